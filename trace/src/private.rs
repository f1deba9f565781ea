//! Text that may be private, in types that say how to redact it.
//!
//! Every field of a [`records!`](crate::records) struct must implement [`Redact`], and `String`
//! does not. So a new field of text does not compile until it has one of the types here.

use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};

/// How each kind of text is to be changed.
pub trait Censor {
    fn name(&mut self, text: &str) -> String;
    fn label(&mut self, text: &str) -> String;
    /// A dictionary's key on the way to a tensor.
    fn key(&mut self, text: &str) -> String;
    fn file(&mut self, path: &str) -> String;
    fn code(&mut self, source: &str) -> String;
    fn operator(&mut self, name: &str) -> String;
    fn text(&mut self, text: &str) -> String;
    fn secret(&mut self, _: &str) -> String {
        String::new()
    }
}

pub trait Redact {
    fn redact(&mut self, _censor: &mut dyn Censor) {}
}

macro_rules! private_text {
    ($(#[$doc:meta] $name:ident => $method:ident),*) => {$(
        #[$doc]
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub String);

        impl Redact for $name {
            fn redact(&mut self, censor: &mut dyn Censor) {
                self.0 = censor.$method(&self.0);
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                $name(text.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    )*};
}

private_text! {
    /// Chosen by the program's author: a variable, function, class or module.
    Name => name,
    /// A mark's label, which may be any string that the program had.
    Label => label,
    /// The path of a source file.
    File => file,
    /// A line of source.
    Code => code,
    /// An operator or a backward node.
    OperatorName => operator,
    /// A version, a GPU's name or a setting. Paths and user names are taken out of it.
    Text => text,
    /// Never shared.
    Secret => secret
}

/// Declares that these types hold no text, so that redaction leaves them as they are.
#[macro_export]
macro_rules! textless {
    ($($kind:ty),*) => {$(impl $crate::Redact for $kind {})*};
}

textless!(bool, u8, u32, u64, usize, f64, whyoom_semantics::Frameworks);

impl<T: Redact> Redact for Option<T> {
    fn redact(&mut self, censor: &mut dyn Censor) {
        self.iter_mut().for_each(|item| item.redact(censor));
    }
}

impl<T: Redact> Redact for Vec<T> {
    fn redact(&mut self, censor: &mut dyn Censor) {
        self.iter_mut().for_each(|item| item.redact(censor));
    }
}

/// Defines structs that are stored, and whose every field is redacted. In JSON, a missing field
/// reads as its default.
#[macro_export]
macro_rules! records {
    ($($(#[$outer:meta])* pub struct $name:ident {
        $($(#[$inner:meta])* pub $field:ident: $kind:ty,)*
    })*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        $(#[$outer])*
        pub struct $name {
            $($(#[$inner])* pub $field: $kind,)*
        }

        impl $crate::Redact for $name {
            fn redact(&mut self, censor: &mut dyn $crate::Censor) {
                $($crate::Redact::redact(&mut self.$field, censor);)*
            }
        }
    )*};
}
