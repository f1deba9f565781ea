//! The digest that a thinned trace stores in place of its events.

use whyoom_trace::{Error, Fact, Result, limits};

use crate::{digest::Digest, numbers::LARGEST_REQUEST};

/// The most items in any list of a stored digest.
pub const MOST_ITEMS: usize = 4096;

pub fn fact(digest: &Digest) -> Fact {
    Fact::Digest(serde_json::to_string(digest).expect("plain data always serializes"))
}

/// Parses a stored digest. The file may be forged, so every number and list is checked against a
/// bound, which keeps later sums from overflowing.
pub fn read(json: &str) -> Result<Digest> {
    fn is_bounded(value: &serde_json::Value, key: &str) -> bool {
        match value {
            serde_json::Value::Number(number) => number.as_u64().is_none_or(|n| {
                n <= if key == "requested" { LARGEST_REQUEST } else { limits::SIZE }
            }),
            serde_json::Value::Array(items) => {
                items.len() <= MOST_ITEMS && items.iter().all(|item| is_bounded(item, key))
            }
            serde_json::Value::Object(fields) => {
                fields.iter().all(|(key, value)| is_bounded(value, key))
            }
            _ => true,
        }
    }
    if json.len() > limits::DIGEST_BYTES {
        return Err(limits::too_large("a digest", limits::DIGEST_BYTES));
    }
    let value = serde_json::from_str(json).ok().filter(|value| is_bounded(value, ""));
    value
        .and_then(|value| serde_json::from_value(value).ok())
        .ok_or(Error::Damaged("its digest does not parse"))
}

#[cfg(test)]
mod tests {
    use whyoom_semantics::Framework;

    use super::*;

    #[test]
    fn frameworks_are_stored_as_bits_and_unknown_ones_are_ignored() {
        let (trainer, peft, from_a_later_release) = (1 << 1, 1 << 4, 1 << 30);
        let json = format!(r#"{{"frameworks":{}}}"#, trainer | peft | from_a_later_release);
        let digest = read(&json).unwrap();
        assert_eq!(digest.frameworks, Framework::Trainer | Framework::Peft);
        assert_eq!(serde_json::json!(digest)["frameworks"], trainer | peft);
    }
}
