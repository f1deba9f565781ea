//! Gives files their real paths, in the trace of a program that ran in the sandbox's scratch copy.

use crate::{Censor, Redact, Trace};

/// Takes a prefix out of paths, and leaves all other text as it is.
struct PrefixRemover<'a>(&'a str);

impl Censor for PrefixRemover<'_> {
    fn file(&mut self, path: &str) -> String {
        path.replace(self.0, "")
    }

    /// The program's arguments are stored as secrets, and may be paths.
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
        let mut remover = PrefixRemover(prefix);
        self.tables.texts.iter_mut().for_each(|text| *text = remover.file(text));
        self.facts.redact(&mut remover);
    }
}
