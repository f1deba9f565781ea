//! The parts of a Chrome trace's JSON that are read.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};

use crate::{Dtype, Shape, limits};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct File<'a> {
    #[serde(borrow)]
    pub trace_events: Vec<Entry<'a>>,
    #[serde(default)]
    pub device_properties: Vec<Properties>,
    #[serde(default)]
    pub distributed_info: Lenient<Distributed>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Properties {
    pub id: u8,
    pub name: String,
    pub total_global_mem: u64,
}

#[derive(Deserialize)]
pub struct Distributed {
    pub rank: u32,
    pub world_size: Option<u32>,
}

/// A field whose type differs between versions. Any other type counts as absent.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Lenient<T> {
    Known(T),
    Other(IgnoredAny),
}

impl<T> Default for Lenient<T> {
    fn default() -> Self {
        Lenient::Other(IgnoredAny)
    }
}

impl<T> Lenient<T> {
    pub fn get(&self) -> Option<&T> {
        if let Lenient::Known(value) = self { Some(value) } else { None }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Entry<'a> {
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub cat: Cow<'a, str>,
    pub ts: f64,
    pub dur: f64,
    tid: Lenient<Thread>,
    pub args: Arguments,
}

/// Some versions write a thread's id as a number, and some as a string.
#[derive(Deserialize)]
#[serde(untagged)]
enum Thread {
    Number(i64),
    Text(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    #[serde(rename = "Device Type")]
    pub device_type: Option<i64>,
    #[serde(rename = "Device Id")]
    pub device_id: Option<i64>,
    #[serde(rename = "Bytes")]
    pub bytes: Option<i64>,
    #[serde(rename = "Addr")]
    pub address: Option<i128>,
    #[serde(rename = "Total Allocated")]
    pub allocated: Option<i64>,
    #[serde(rename = "Total Reserved")]
    pub reserved: Option<i64>,
    #[serde(rename = "Input Dims")]
    dims: Lenient<Vec<Lenient<Vec<u64>>>>,
    #[serde(rename = "Input type")]
    types: Lenient<Vec<String>>,
    #[serde(rename = "Concrete Inputs")]
    values: Lenient<Vec<String>>,
}

/// The profiler's C++ names for dtypes, and PyTorch's own.
const TYPES: [(&str, &str); 8] = [
    ("float", "float32"),
    ("double", "float64"),
    ("c10::Half", "float16"),
    ("c10::BFloat16", "bfloat16"),
    ("long int", "int64"),
    ("long", "int64"),
    ("int", "int32"),
    ("bool", "bool"),
];

impl Entry<'_> {
    pub fn thread(&self) -> Option<i64> {
        match self.tid.get()? {
            Thread::Number(id) => Some(*id),
            Thread::Text(id) => id.parse().ok(),
        }
    }

    pub fn is_memory(&self) -> bool {
        self.name == "[memory]"
    }

    pub fn is_on_host(&self) -> bool {
        ["cpu_op", "Operator", "user_annotation", "python_function"].contains(&&*self.cat)
    }

    /// Splits a name such as `train.py(12): main`, which `with_stack=True` writes.
    pub fn python_frame(&self) -> Option<(&str, u32, &str)> {
        let (place, function) = self.name.split_once("): ")?;
        let (file, line) = place.rsplit_once('(')?;
        Some((file, line.parse().ok()?, function))
    }

    /// An operator's tensor argument, with `record_shapes=True`.
    pub fn tensor(&self, index: usize) -> Option<Shape> {
        let dims = self.args.dims.get()?.get(index)?.get()?;
        let name = self.args.types.get().and_then(|types| types.get(index));
        let known = TYPES.iter().find(|(theirs, _)| name.is_some_and(|name| name == theirs));
        shape(dims, known.map_or(Dtype::UNKNOWN, |(_, ours)| Dtype::named(ours)))
    }

    /// The tensor that a factory such as `empty` was asked for. Its arguments are the sizes, then
    /// perhaps the strides, then the dtype.
    pub fn requested_tensor(&self) -> Option<Shape> {
        let values = self.args.values.get()?;
        let dims: Vec<u64> = serde_json::from_str(values.first()?).ok()?;
        shape(&dims, Dtype(values.iter().skip(1).take(2).find_map(|value| value.parse().ok())?))
    }
}

fn shape(dims: &[u64], dtype: Dtype) -> Option<Shape> {
    let requested =
        dims.iter().try_fold(dtype.bytes().unwrap_or(0), |n, &dim| n.checked_mul(dim))?;
    let is_tensor = (1..=limits::DIMENSIONS).contains(&dims.len());
    is_tensor.then(|| Shape { requested, dims: Some(dims.to_vec()), dtype })
}
