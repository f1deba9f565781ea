//! Rewrites the JSON of a version 1 digest as that of version 2.

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{paths, run};
use crate::{Dtype, End, Environment, Error, Result, Shape, limits};

const UNREADABLE: Error = Error::Damaged("its digest does not parse");

/// The order of a breakdown's bytes, which are now stored by name.
const ROLES: [&str; 9] = [
    "parameters",
    "optimizer_state",
    "set_up",
    "leaked",
    "gradients",
    "inputs",
    "activations",
    "temporaries",
    "workspaces",
];

pub fn upgrade(json: &str) -> Result<String> {
    if json.len() > limits::DIGEST_BYTES {
        return Err(limits::too_large("a digest", limits::DIGEST_BYTES));
    }
    let mut digest: Value = serde_json::from_str(json).map_err(|_| UNREADABLE)?;
    visit(&mut digest)?;
    Ok(digest.to_string())
}

fn visit(value: &mut Value) -> Result<()> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(visit),
        Value::Object(fields) => {
            for (key, mut value) in std::mem::take(fields) {
                visit(&mut value)?;
                if !value.is_null() {
                    let (key, value) = field(&key, value)?;
                    fields.insert(key.into(), value);
                }
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// A field's name and value in version 2. The name alone decides, since no changed field shared its
/// name with a field of another type.
fn field(key: &str, value: Value) -> Result<(&str, Value)> {
    let items = || value.as_array().into_iter().flatten();
    let pairs = |names| items().map(|pair| named(names, pair)).collect();
    Ok(match key {
        "environment" => (key, convert::<run::Environment, Environment>(value)?),
        "ending" => (key, convert::<run::Ending, End>(value)?),
        "path" => (key, json!(paths::parse(value.as_str().ok_or(UNREADABLE)?)?)),
        "shape" => (key, shape(&value)),
        "inputs" => (key, items().map(shape).collect()),
        "category" => ("role", value),
        "breakdown" | "first_step_peak" => (key, named(&ROLES, &value)),
        "trains" => ("kind", json!(if value == true { "Training" } else { "Evaluation" })),
        "is_read" => ("usage", json!(if value == true { "Repeated" } else { "Unknown" })),
        "batch_size" => ("axes", json!({ "batch_size": value })),
        "share" => ("group", value),
        "float64" => (key, named(&["largest", "share"], &value)),
        "empty_cache" => (key, named(&["place", "steps"], &value)),
        "changes" => (key, pairs(&["now", "usually"])),
        "first_steps" => (key, pairs(&["position", "index"])),
        "growing_sites" => (key, pairs(&["site", "leaks"])),
        _ => (key, value),
    })
}

fn convert<Old: DeserializeOwned, New: From<Old> + Serialize>(value: Value) -> Result<Value> {
    serde_json::from_value(value).map(|old: Old| json!(New::from(old))).map_err(|_| UNREADABLE)
}

/// Turns an array into an object with these names.
fn named(names: &[&str], items: &Value) -> Value {
    let pairs = names.iter().zip(items.as_array().into_iter().flatten());
    pairs.map(|(name, item)| (name.to_string(), item.clone())).collect::<Map<_, _>>().into()
}

/// Version 1 stored a shape as text, such as `float32[8, 3]`.
fn shape(text: &Value) -> Value {
    let text = text.as_str().unwrap_or_default();
    let (dtype, dims) = text.split_at(text.find('[').unwrap_or(0));
    json!(Shape { requested: 0, dims: serde_json::from_str(dims).ok(), dtype: Dtype::named(dtype) })
}
