//! The program's own options, and how to set one on its command line.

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

const OFF: &str = "False";

/// A new value for an option.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub spellings: Vec<String>,
    pub form: Form,
    pub value: String,
}

impl ProgramOption {
    /// In lower case, and with `_` between words.
    pub(crate) fn name(&self) -> String {
        let longest = self.spellings.first().map_or("", |it| it.trim_start_matches(['-', '+']));
        longest.to_lowercase().replace(['-', '.'], "_")
    }

    pub fn name_matches(&self, pattern: &str) -> bool {
        Regex::new(pattern).expect("a fixed pattern").is_match(&self.name())
    }

    pub fn number(&self) -> Option<u64> {
        if let Some(Value::Number(number)) = self.value { Some(number) } else { None }
    }

    pub fn set_to(&self, value: impl ToString) -> Setting {
        Setting { spellings: self.spellings.clone(), form: self.form, value: value.to_string() }
    }

    /// `None` unless it is a switch that is on. The setting takes it out of the command.
    pub fn switched_off(&self) -> Option<Setting> {
        (self.form == Form::Switch && self.value == Some(Value::Bool(true)))
            .then(|| self.set_to(OFF))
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
            Form::Switch if self.value == OFF => Vec::new(),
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
        if self.form == Form::Switch && self.value == OFF {
            if let Some(at) =
                (first..end).find(|&at| is_flag(command[at].split('=').next().unwrap_or_default()))
            {
                let has_value =
                    command.get(at + 1).is_some_and(|it| it.eq_ignore_ascii_case("true"));
                command.drain(at..=at + usize::from(has_value));
            }
            return;
        }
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
    fn a_switch_is_taken_out_with_its_value() {
        for given in ["--bf16", "--bf16 True", "--bf16=true"] {
            let mut words: Vec<String> =
                format!("a.py {given} x").split(' ').map(Into::into).collect();
            Setting { spellings: vec!["--bf16".into()], form: Switch, value: OFF.into() }
                .apply(&mut words, 1);
            assert_eq!(words, ["a.py", "x"]);
        }
    }

    #[test]
    fn a_launchers_options_and_what_follows_two_dashes_stay() {
        assert_eq!(set("run -b 8 a.py -- -b 8", &["-b"], Separate), "run -b 8 a.py -b 4 -- -b 8");
        assert_eq!(set("a.py --low False", &["--low"], Switch), "a.py --low False --low");
    }
}
