//! Version 1 stored a holder's path as the text that reports print.

use crate::{Link, Part, Path, Result, limits};

/// What comes before a part's name, and what after it. Longer openings come first.
const FORMS: [(&str, &str, Link); 8] = [
    (" closure: ", "", Link::Closure),
    (" (cycle: ", ")", Link::Cycle),
    (" → ", "()", Link::Frame),
    ("(): ", "", Link::Default),
    (": ", "", Link::Local),
    ("[*]", "", Link::Items),
    ("['", "']", Link::Key),
    (".", "", Link::Attribute),
];

/// Parses a path such as `train(): self.history['val'][*]`. Text that is no path becomes the name
/// of a root.
pub fn parse(text: &str) -> Result<Path> {
    if text.len() > limits::TEXT_BYTES {
        return Err(limits::too_large("a name", limits::TEXT_BYTES));
    }
    Ok(parts(text).map_or_else(|| Path::new([(Link::Root, text)]), |parts| Path { parts }))
}

fn parts(mut rest: &str) -> Option<Vec<Part>> {
    let (mut parts, mut form) = (Vec::new(), ("", "", Link::Root));
    for _ in 0..limits::PATH_PARTS {
        let (opening, closing, mut link) = form;
        rest = &rest[opening.len()..];
        let (name, after) =
            rest.split_at(rest.find(|c| " :.['()".contains(c)).unwrap_or(rest.len()));
        rest = after.strip_prefix(closing)?;
        let is_default = link == Link::Attribute && rest.starts_with("(): ");
        if matches!(link, Link::Root | Link::Attribute) && !is_default && rest.starts_with("()") {
            (link, rest) = (Link::Call, &rest[2..]);
        }
        parts.push(Part { link, name: name.into() });
        if rest.is_empty() {
            return Some(parts);
        }
        form = FORMS.into_iter().find(|(opening, ..)| rest.starts_with(opening))?;
    }
    None
}
