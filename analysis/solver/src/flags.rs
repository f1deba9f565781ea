//! The program's own options: what each may be for, and how to set one on its command line.
//!
//! A name only suggests what to try. `comparison.rs` judges what the flag then did.

use regex_lite::Regex;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct ProgramOption {
    /// The longest first, as in `--batch-size`, `-b`.
    pub spellings: Vec<String>,
    pub form: Form,
    /// In the run that was surveyed.
    pub value: Option<Value>,
    #[serde(default)]
    pub help: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum Form {
    /// `--flag`
    Switch,
    /// `--flag 4`
    Separate,
    /// `flag=4`
    Joined,
    /// A variable of a script with no parser, which `--name=4` may or may not replace.
    Guessed,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
pub enum Value {
    Bool(bool),
    Number(u64),
    Text(String),
}

/// A new value for an option.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub spellings: Vec<String>,
    pub form: Form,
    pub value: String,
}

/// What suggests that an option has some purpose. The patterns are matched against its name, in
/// lower case and with `_` between words, and against its help.
pub struct Hint {
    pub name: &'static str,
    pub help: Option<&'static str>,
    /// A name that matches this is for something else.
    pub unless: &'static str,
}

fn matches(pattern: &str, text: &str) -> bool {
    Regex::new(pattern).expect("a fixed pattern").is_match(text)
}

impl Hint {
    /// The options that it suggests, those with a telling name first.
    pub fn find<'a>(&self, options: &'a [ProgramOption]) -> Vec<&'a ProgramOption> {
        let [name, unless] =
            [self.name, self.unless].map(|it| Regex::new(it).expect("a fixed pattern"));
        let help = self.help.map(|it| Regex::new(it).expect("a fixed pattern"));
        let allowed = options.iter().filter(|it| !unless.is_match(&it.name()));
        let (mut named, others): (Vec<_>, Vec<_>) =
            allowed.partition(|it| name.is_match(&it.name()));
        let is_described = |it: &&ProgramOption| {
            help.as_ref().is_some_and(|help| help.is_match(&it.help.to_lowercase()))
        };
        named.extend(others.into_iter().filter(is_described));
        named
    }
}

impl ProgramOption {
    fn name(&self) -> String {
        let longest = self.spellings.first().map_or("", |it| it.trim_start_matches(['-', '+']));
        longest.to_lowercase().replace(['-', '.'], "_")
    }

    pub fn name_matches(&self, pattern: &str) -> bool {
        matches(pattern, &self.name())
    }

    pub fn number(&self) -> Option<u64> {
        if let Some(Value::Number(number)) = self.value { Some(number) } else { None }
    }

    pub fn set_to(&self, value: impl ToString) -> Setting {
        Setting { spellings: self.spellings.clone(), form: self.form, value: value.to_string() }
    }

    /// `None` unless it is a boolean that is off, or a number that stands for one.
    pub fn switched_on(&self) -> Option<Setting> {
        match self.value {
            Some(Value::Bool(false)) => Some(self.set_to("True")),
            None if self.form == Form::Switch => Some(self.set_to("True")),
            Some(Value::Number(0)) if !self.name_matches("size|num|layers|blocks|steps") => {
                Some(self.set_to(1))
            }
            _ => None,
        }
    }
}

impl Setting {
    /// As it is added to a command.
    pub fn words(&self) -> Vec<String> {
        let (flag, value) =
            (self.spellings.first().cloned().unwrap_or_default(), self.value.clone());
        match self.form {
            Form::Switch => vec![flag],
            Form::Separate => vec![flag, value],
            Form::Joined | Form::Guessed => vec![format!("{flag}={value}")],
        }
    }

    /// Changes the option's last mention in the command, or else adds it at the end. The program's
    /// own arguments start at `first`, and a launcher's come before.
    pub fn apply(&self, command: &mut Vec<String>, first: usize) {
        let is_flag = |word: &str| {
            self.spellings
                .iter()
                .any(|it| it.trim_start_matches('+') == word.trim_start_matches('+'))
        };
        let end = (first..command.len()).find(|&at| command[at] == "--").unwrap_or(command.len());
        for at in (first..end).rev().filter(|_| self.form != Form::Switch) {
            if let Some((flag, _)) = command[at].split_once('=').filter(|(flag, _)| is_flag(flag)) {
                command[at] = format!("{flag}={}", self.value);
                return;
            }
            if command[at].starts_with('-') && is_flag(&command[at]) && at + 1 < end {
                command[at + 1] = self.value.clone();
                return;
            }
        }
        command.splice(end..end, self.words());
    }
}

#[cfg(test)]
mod tests {
    use super::{Form::*, *};

    fn set(command: &str, spellings: &[&str], form: Form) -> String {
        let mut words: Vec<String> = command.split(' ').map(Into::into).collect();
        let first = words.iter().position(|it| it.ends_with(".py")).unwrap() + 1;
        let spellings = spellings.iter().map(|&it| it.into()).collect();
        Setting { spellings, form, value: "4".into() }.apply(&mut words, first);
        words.join(" ")
    }

    #[test]
    fn an_option_is_changed_where_the_user_wrote_it() {
        let batch = ["--batch", "-b"];
        assert_eq!(set("a.py --batch 8 --lr 1", &batch, Separate), "a.py --batch 4 --lr 1");
        assert_eq!(set("a.py --batch=8 -b 16", &batch, Separate), "a.py --batch=8 -b 4");
        assert_eq!(set("a.py +data.batch=8 x", &["data.batch"], Joined), "a.py +data.batch=4 x");
        assert_eq!(set("a.py batch out", &["batch"], Joined), "a.py batch out batch=4");
    }

    #[test]
    fn a_launchers_options_and_what_follows_two_dashes_stay() {
        assert_eq!(set("run -b 8 a.py -- -b 8", &["-b"], Separate), "run -b 8 a.py -b 4 -- -b 8");
        assert_eq!(set("a.py --low False", &["--low"], Switch), "a.py --low False --low");
    }
}
