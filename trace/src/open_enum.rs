//! Enums that later releases may add to.

/// Defines an enum that reads an unknown variant as its first. Variants are only ever appended.
#[macro_export]
macro_rules! open_enum {
    ($($(#[$outer:meta])* pub enum $name:ident {
        $(#[$first_doc:meta])* $first:ident,
        $($(#[$doc:meta])* $variant:ident,)*
    })*) => {$(
        $(#[$outer])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        pub enum $name {
            $(#[$first_doc])*
            #[default]
            $first,
            $($(#[$doc])* $variant,)*
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> std::result::Result<Self, D::Error> {
                const ALL: &[$name] = &[$name::$first, $($name::$variant),*];
                const NAMES: &[&str] = &[stringify!($first), $(stringify!($variant)),*];
                let index = if from.is_human_readable() {
                    let name = <String as serde::Deserialize>::deserialize(from)?;
                    NAMES.iter().position(|known| *known == name).unwrap_or(0)
                } else {
                    <u32 as serde::Deserialize>::deserialize(from)? as usize
                };
                Ok(ALL.get(index).copied().unwrap_or_default())
            }
        }

        $crate::textless!($name);
    )*};
}
