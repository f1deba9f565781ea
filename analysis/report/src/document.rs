//! A report's parts, and their forms as plain text and as Markdown.
//!
//! Text from a trace may be forged, so it appears only through [`crate::words::code`] or in a
//! [`Part::Code`], where no renderer acts on it.

use serde::{Deserialize, Serialize};
use whyoom_trace::text::printable;

/// Plain text is wrapped to this many columns.
const WIDTH: usize = 92;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Markdown,
    Json,
}

impl Format {
    pub(crate) fn render(
        self,
        document: impl FnOnce() -> Document,
        json: impl FnOnce() -> serde_json::Value,
    ) -> String {
        match self {
            Format::Text => document().to_text(),
            Format::Markdown => document().to_markdown(),
            Format::Json => format!("{:#}\n", json()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Heading(String),
    Text(String),
    Bullets(Vec<String>),
    /// A label and a sentence for each line.
    Labelled(Vec<(String, String)>),
    /// The first row is the header.
    Table(Vec<Vec<String>>),
    /// A diff.
    Code(String),
    /// Code to paste, so its text form is not indented.
    Python(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Document(pub Vec<Part>);

impl Document {
    pub fn heading(&mut self, text: impl Into<String>) {
        self.0.push(Part::Heading(text.into()));
    }

    pub fn text(&mut self, text: impl Into<String>) {
        self.0.extend(Some(text.into()).filter(|text| !text.is_empty()).map(Part::Text));
    }

    pub fn bullets(&mut self, items: Vec<String>) {
        self.0.extend((!items.is_empty()).then_some(Part::Bullets(items)));
    }

    pub fn labelled<'a>(&mut self, lines: impl IntoIterator<Item = (&'a str, String)>) {
        self.0.push(Part::Labelled(
            lines.into_iter().map(|(label, text)| (label.into(), text)).collect(),
        ));
    }

    pub fn table<const N: usize>(
        &mut self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let all: Vec<Vec<String>> =
            [header.map(String::from)].into_iter().chain(rows).map(Vec::from).collect();
        self.0.extend((all.len() > 1).then_some(Part::Table(all)));
    }

    pub fn to_text(&self) -> String {
        self.render(|part| match part {
            Part::Heading(text) => {
                format!("{text}\n{}", "─".repeat(text.chars().count().min(WIDTH)))
            }
            Part::Text(text) => wrap(text, "", ""),
            Part::Bullets(items) => lines(items.iter().map(|item| wrap(item, "  - ", "    "))),
            Part::Labelled(pairs) => {
                let width = pairs.iter().map(|(label, _)| label.len()).max().unwrap_or(0) + 2;
                lines(pairs.iter().map(|(label, text)| {
                    wrap(text, &format!("  {label:width$}"), &" ".repeat(width + 2))
                }))
            }
            Part::Table(rows) => {
                let width = |column: usize| {
                    rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
                };
                let cell = |(column, text): (usize, &String)| format!("  {text:0$}", width(column));
                lines(rows.iter().map(|row| {
                    row.iter().enumerate().map(cell).collect::<String>().trim_end().into()
                }))
            }
            Part::Code(code) => lines(code.lines().map(|line| format!("    {}", printable(line)))),
            Part::Python(code) => lines(code.lines().map(printable)),
        })
    }

    /// How many lines its text takes in a terminal that is just wide enough for wrapped prose.
    pub fn height(&self) -> usize {
        self.to_text().lines().map(|line| line.chars().count().div_ceil(WIDTH).max(1)).sum()
    }

    pub fn to_markdown(&self) -> String {
        self.render(|part| match part {
            Part::Heading(text) => format!("### {text}"),
            Part::Text(text) => text.clone(),
            Part::Bullets(items) => lines(items.iter().map(|item| format!("- {item}"))),
            Part::Labelled(pairs) => lines(pairs.iter().map(|(label, text)| {
                if label.is_empty() {
                    format!("  - {text}")
                } else {
                    format!("- **{label}:** {text}")
                }
            })),
            Part::Table(rows) => {
                // A `|` ends a cell even inside code. Escaping it is not safe, since a backslash in
                // the text could undo the escape, so it is replaced.
                let row = |cells: &Vec<String>| {
                    let cells: Vec<_> = cells.iter().map(|cell| cell.replace('|', "¦")).collect();
                    format!("| {} |", cells.join(" | "))
                };
                let rule = format!("|{}", "---|".repeat(rows[0].len()));
                lines([row(&rows[0]), rule].into_iter().chain(rows[1..].iter().map(row)))
            }
            Part::Code(code) => fenced("diff", code),
            Part::Python(code) => fenced("python", code),
        })
    }

    fn render(&self, part: impl Fn(&Part) -> String) -> String {
        self.0.iter().map(part).collect::<Vec<_>>().join("\n\n") + "\n"
    }
}

fn fenced(language: &str, code: &str) -> String {
    let code = lines(code.lines().map(|line| printable(line).replace("```", "'''")));
    format!("```{language}\n{code}\n```")
}

fn lines(all: impl Iterator<Item = String>) -> String {
    all.collect::<Vec<_>>().join("\n")
}

/// Wraps a paragraph, with the indent `first` on its first line and `rest` on the others. It never
/// breaks inside code, so that a path or a source line can be copied whole.
fn wrap(text: &str, first: &str, rest: &str) -> String {
    let mut in_code = false;
    let words = text.split(|c| {
        in_code ^= c == '`';
        c == ' ' && !in_code
    });
    let (mut out, mut used, mut is_empty) = (first.to_owned(), first.len(), true);
    for word in words {
        let length = word.chars().count();
        if !is_empty && used + 1 + length > WIDTH {
            out += &format!("\n{rest}");
            used = rest.len();
        } else if !is_empty {
            out.push(' ');
            used += 1;
        }
        out += word;
        (used, is_empty) = (used + length, false);
    }
    out
}
