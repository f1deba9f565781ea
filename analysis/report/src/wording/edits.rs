//! Small before-and-after fixes, for the lines that are simple enough to be sure about.

use whyoom_model::digest::Frame;

use crate::finding::Edit;

fn is_balanced(text: &str) -> bool {
    let mut depth = 0;
    for c in text.chars() {
        depth += i32::from("([{".contains(c)) - i32::from(")]}".contains(c));
        if depth < 0 {
            return false;
        }
    }
    depth == 0
        && !text.contains(['#', ';', '\\'])
        && !text.trim_end().ends_with([',', ':', '+', '-', '*', '/'])
}

fn without_comment(line: &Frame) -> String {
    line.source.split("  #").next().unwrap_or_default().to_owned()
}

/// The text outside all brackets.
fn outer(text: &str) -> String {
    let mut depth = 0;
    let keep = |&c: &char| {
        depth += i32::from("([{".contains(c));
        let outside = depth == 0;
        depth -= i32::from(")]}".contains(c));
        outside
    };
    text.chars().filter(keep).collect()
}

/// Calls `method` on what a line adds to its holder: `total += x`, `all.append(x)` or `all[k] = x`.
pub fn call_on_added(line: Option<&Frame>, method: &str) -> Option<Edit> {
    let before = without_comment(line?);
    let (start, value, end) =
        match (before.split_once(" += "), before.split_once(".append("), before.split_once("] = "))
        {
            (Some((target, value)), ..) => (format!("{target} += "), value, ""),
            (_, Some((target, rest)), _) => {
                (format!("{target}.append("), rest.strip_suffix(')')?, ")")
            }
            (.., Some((target, value))) => (format!("{target}] = "), value, ""),
            _ => return None,
        };
    let outer = outer(value);
    // A record or a choice is not one tensor, and a capital letter starts a class's name.
    let is_record =
        value.starts_with(|c: char| "([{".contains(c) || c.is_uppercase()) && !outer.contains(' ');
    if !is_balanced(&before)
        || value.ends_with(&format!(".{method}()"))
        || is_record
        || outer.contains(',')
        || outer.contains(" if ")
    {
        return None;
    }
    let value =
        if outer.contains([' ', '/', '*', '+', '-']) { format!("({value})") } else { value.into() };
    Some(Edit { after: format!("{start}{value}.{method}(){end}"), before })
}

pub fn without_argument(line: Option<&Frame>, argument: &str) -> Option<Edit> {
    let before = line?.source.to_string();
    let forms = [format!(", {argument}"), format!("{argument}, "), argument.to_owned()];
    let after = forms
        .iter()
        .find(|form| before.contains(*form))
        .map(|form| before.replacen(form, "", 1))?;
    Some(Edit { before, after })
}

pub fn under_no_grad(line: Option<&Frame>) -> Option<Edit> {
    let before =
        line.map(without_comment).filter(|source| !source.is_empty() && is_balanced(source))?;
    Some(Edit { after: format!("with torch.no_grad():\n    {before}"), before })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detached(source: &str) -> Option<String> {
        call_on_added(Some(&Frame { source: source.into(), ..Frame::default() }), "detach")
            .map(|edit| edit.after)
    }

    #[test]
    fn the_added_value_gets_the_call() {
        assert_eq!(detached("total += loss").unwrap(), "total += loss.detach()");
        assert_eq!(detached("total += f(a, b)").unwrap(), "total += f(a, b).detach()");
        assert_eq!(
            detached("log['val'].append(sum / 3)").unwrap(),
            "log['val'].append((sum / 3).detach())"
        );
    }

    #[test]
    fn what_is_not_one_tensor_gets_no_edit() {
        for source in
            ["all.append((x, y))", "all.append(Pair(x, y))", "total += f(", "h = cell(x, h)"]
        {
            assert_eq!(detached(source), None, "{source}");
        }
    }
}
