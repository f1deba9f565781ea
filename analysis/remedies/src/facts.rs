//! What remedies may know of a run, and the conditions that several of them share.

use whyoom_model::{
    digest::{DeviceDigest, Digest, Evidence, Place, Role},
    run::Run,
};
use whyoom_projection::gpus;
use whyoom_rules::Case;
use whyoom_semantics::{Framework, Frameworks};
use whyoom_trace::{Capability, Dtype, Feature};

#[derive(Clone)]
pub struct Facts<'a> {
    pub digest: &'a Digest,
    /// Those of the whole run, or of the line that a finding is about.
    pub frameworks: Frameworks,
    /// The one that is asked about.
    pub device: &'a DeviceDigest,
    /// The card that is asked about, in place of the recorded one.
    pub gpu: Option<&'a str>,
    /// The ids and values of all the remedies that are applied together.
    pub chosen: Vec<(&'static str, &'a str)>,
    /// The recorded batch size, and whether only a tensor's first dimension told it.
    pub batch: Option<u64>,
    pub is_batch_guessed: bool,
    /// The batch size that a plan has found.
    pub smaller_batch: Option<u64>,
    /// For the names of modules. A finding has only the digest.
    pub run: Option<&'a Run>,
}

pub struct Condition {
    /// It follows the word "needs".
    pub text: &'static str,
    /// Given the remedy's value.
    pub holds: fn(&Facts, &str) -> bool,
}

pub const TRAINING: Condition =
    Condition { text: "a run that trains", holds: |facts, _| facts.trains() };
pub const SHAPES: Condition = Condition {
    text: "a recording by whyoom, which has shapes and operators",
    holds: |facts, _| facts.digest.environment.has(Capability::Shapes),
};
pub const WEIGHTS: Condition = Condition {
    text: "a recording that shows the model's parameters",
    holds: |facts, _| facts.device.worst().breakdown[Role::Parameters] > 0,
};
pub const OWN_CODE: Condition =
    Condition { text: "a script of your own", holds: |facts, _| facts.has_own_code() };
pub const OWN_LOOP: Condition =
    Condition { text: "a loop of your own", holds: |facts, _| facts.has_own_loop() };
pub const SEVERAL_SAMPLES: Condition = Condition {
    text: "a batch of more than 1",
    holds: |facts, _| facts.batch > Some(facts.digest.replicas()),
};
pub const GENERATION: Condition = Condition {
    text: "a run that generates with a key-value cache",
    holds: |facts, _| !facts.trains() && facts.device.cache.is_some(),
};

impl<'a> Facts<'a> {
    pub fn of(digest: &'a Digest, device: &'a DeviceDigest) -> Self {
        let frameworks = digest.frameworks;
        Facts {
            digest,
            frameworks,
            device,
            gpu: None,
            chosen: Vec::new(),
            batch: digest.axes.batch_size,
            is_batch_guessed: digest.axes.evidence != Evidence::Measured,
            smaller_batch: None,
            run: None,
        }
    }

    /// For a finding about one line, whose fix is in the words of the frameworks that ran it.
    pub fn at(case: Case<'a>, place: &Place) -> Self {
        Facts { frameworks: place.frameworks, ..Facts::of(case.digest, case.device) }
    }

    pub fn uses(&self, framework: Framework) -> bool {
        self.frameworks.contains(framework)
    }

    /// The words of the first of these frameworks that ran, or else the `plain` ones.
    pub fn pick<T: Into<String> + Clone>(&self, words: &[(Framework, T)], plain: T) -> String {
        words.iter().find(|it| self.uses(it.0)).map_or(plain, |it| it.1.clone()).into()
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.digest.program.features.contains(&feature)
    }

    pub fn value_of(&self, id: &str) -> Option<&str> {
        self.chosen.iter().rfind(|it| it.0 == id).map(|it| it.1)
    }

    pub fn is_on_cpu(&self) -> bool {
        self.device.device.is_host()
    }

    pub fn trains(&self) -> bool {
        self.digest.training_steps > 0
    }

    /// The roles that take a tenth or more at the worst moment.
    pub fn large_roles(&self) -> Vec<Role> {
        let moment = self.device.worst();
        Role::ALL
            .into_iter()
            .filter(|&role| moment.breakdown[role] >= moment.allocated / 10)
            .collect()
    }

    /// Whether the step that needs the most only evaluates, in a run that trains.
    pub fn is_worst_in_evaluation(&self) -> bool {
        let device = self.device;
        let step = device.steps.iter().rfind(|step| Some(step.index) <= device.worst().step);
        self.trains() && step.is_some_and(|step| !step.trains())
    }

    /// Whether most of the weights are frozen, or will be.
    pub fn has_frozen_weights(&self) -> bool {
        let kinds = self.device.worst().parameters;
        kinds.frozen + kinds.quantised > kinds.trainable
            || self.uses(Framework::Peft)
            || self.value_of("lora").is_some()
    }

    /// A trace that does not say counts as float32.
    pub fn has_float32_weights(&self) -> bool {
        matches!(self.digest.program.weights, Dtype::FLOAT32 | Dtype::UNKNOWN)
    }

    /// Ultralytics builds and trains its models itself, whoever calls it.
    pub fn has_own_code(&self) -> bool {
        !self.digest.program.has_no_own_code && !self.uses(Framework::Ultralytics)
    }

    pub fn has_own_loop(&self) -> bool {
        self.has_own_code() && !self.uses(Framework::Trainer) && !self.uses(Framework::Lightning)
    }

    /// `None` if the card is not known.
    pub fn has_bfloat16(&self) -> Option<bool> {
        let by_name = |name: &str| gpus::named(name).map(|gpu| gpu.capability.0 as u32);
        let recorded = || self.device.generation.or_else(|| by_name(&self.device.gpu));
        self.gpu.map_or_else(recorded, by_name).map(|major| major >= gpus::FIRST_WITH_BFLOAT16)
    }

    /// The 16-bit type for this card. float16 works on every one.
    pub fn half(&self) -> &'static str {
        if self.has_bfloat16() == Some(true) { "bfloat16" } else { "float16" }
    }
}
