//! Gives the files of a run in a scratch copy their real paths.

use crate::{Censor, Redact, Trace};

struct Without<'a>(&'a str);

impl Censor for Without<'_> {
    fn file(&mut self, path: &str) -> String {
        path.replace(self.0, "")
    }

    /// Arguments are secrets, and may be paths.
    fn secret(&mut self, text: &str) -> String {
        self.file(text)
    }

    fn name(&mut self, text: &str) -> String {
        text.into()
    }

    fn label(&mut self, text: &str) -> String {
        text.into()
    }

    fn key(&mut self, text: &str) -> String {
        text.into()
    }

    fn code(&mut self, text: &str) -> String {
        text.into()
    }

    fn operator(&mut self, text: &str) -> String {
        text.into()
    }

    fn text(&mut self, text: &str) -> String {
        text.into()
    }
}

impl Trace {
    pub fn remove_from_paths(&mut self, prefix: &str) {
        let mut without = Without(prefix);
        self.tables.texts.iter_mut().for_each(|text| *text = without.file(text));
        self.facts.redact(&mut without);
    }
}
