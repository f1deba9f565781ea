//! A remedy as `--with` applies it to a running program, written as `offload` or `split=8`.
//! `whyoom/_remedies/start.py` has the other half of each.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{each::REMEDIES, remedy::Remedy};

/// A remedy's id, and its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct With {
    id: String,
    value: String,
}

impl With {
    pub fn new(id: &str, value: &str) -> Result<Self, String> {
        let run_time = Remedy::called(id).and_then(|it| it.run_time.as_ref()).ok_or_else(|| {
            let all = REMEDIES.iter().filter(|it| it.run_time.is_some()).map(|it| it.id);
            format!("write one of {}", all.collect::<Vec<_>>().join(", "))
        })?;
        let value = (run_time.parse)(value).map_err(|advice| match value {
            "" => format!("it needs a value, as in {id}={}: {advice}", run_time.value),
            _ => advice,
        })?;
        Ok(With { id: id.into(), value })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn value(&self) -> &str {
        &self.value
    }
}

impl FromStr for With {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (id, value) = text.split_once('=').unwrap_or((text, ""));
        With::new(id, value)
    }
}

impl fmt::Display for With {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}{}", self.id, if self.value.is_empty() { "" } else { "=" }, self.value)
    }
}
