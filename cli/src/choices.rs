//! The flags of `whyoom whatif` that change the program: one for each remedy that a trace can estimate.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, Error, FromArgMatches};
use whyoom_remedies::{Choice, REMEDIES, Remedy};

pub struct Choices(pub Vec<Choice>);

fn with_flags() -> impl Iterator<Item = &'static Remedy> {
    REMEDIES.into_iter().filter(|remedy| remedy.has_flag())
}

impl Args for Choices {
    fn augment_args(command: Command) -> Command {
        let flag = |remedy: &'static Remedy| {
            let takes_value = remedy.value.is_some();
            let needs_value = Choice::new(remedy.id, "").is_err();
            let flag = Arg::new(remedy.id)
                .long(remedy.id)
                .help(remedy.summary)
                .help_heading("Other changes, which combine")
                .action(ArgAction::Append)
                .num_args(usize::from(needs_value)..=usize::from(takes_value))
                .value_name(remedy.value.as_ref().map(|value| value.name))
                .value_parser(|value: &str| Choice::new(remedy.id, value));
            if needs_value { flag } else { flag.default_missing_value("") }
        };
        command.args(with_flags().map(flag))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Choices {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let given = with_flags().filter_map(|remedy| matches.get_many::<Choice>(remedy.id));
        Ok(Choices(given.flatten().cloned().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|choices| *self = choices)
    }
}
