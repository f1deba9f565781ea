//! The one table of what operators, scopes and frameworks' frames mean.
//!
//! No other crate matches on such a name. The trace crate depends on this one, because the recorder
//! and the importers need the table as well as the analysis.

mod frames;
mod frameworks;
mod operators;
mod tracebacks;

pub use frames::{Activity, in_package, is_launcher, is_library, is_python_file};
pub use frameworks::{
    Framework, Frameworks, STATE_MAKERS, is_public_optimizer, is_public_package, is_torch,
    most_state_per_parameter, state_per_parameter,
};
pub use operators::{
    Access, CROSS_ENTROPY, LOG_SOFTMAX, Operator, Precision, Scope, is_builtin_node, is_cast,
    is_leaf_node,
};
pub use tracebacks::{Call, Context, Program, Stage};
