//! Fixes in a framework's own words. `tests/test_remedies.py` checks the table's names against the
//! installed libraries.

use std::sync::LazyLock;

use serde::Deserialize;
use whyoom_semantics::{Framework, Frameworks};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Remedy {
    SmallerBatch,
    SmallerEvaluationBatch,
    FewerActivations,
    LessState,
    LessGathered,
    SmallerWeights,
    SmallerCache,
    SmallerPrefill,
    FewerPredictions,
    ClearResults,
    FusedAttention,
    ComputeLess,
    NoCache,
    NoLayerOutputs,
}

#[derive(Deserialize)]
struct Row {
    remedy: Remedy,
    framework: Framework,
    /// The next row has the words for any other card.
    #[serde(default)]
    needs_bfloat16: bool,
    text: String,
}

static TABLE: LazyLock<Vec<Row>> =
    LazyLock::new(|| serde_json::from_str(include_str!("remedies.json")).expect("a fixed table"));

impl Remedy {
    /// The first row for any of the `frameworks`, or else the words for plain PyTorch.
    /// They hold on any card.
    pub fn text(self, frameworks: Frameworks) -> &'static str {
        self.text_for_card(frameworks, false)
    }

    pub fn text_for_card(self, frameworks: Frameworks, has_bfloat16: bool) -> &'static str {
        let mut rows = TABLE.iter().filter(|row| has_bfloat16 || !row.needs_bfloat16);
        let row = rows.find(|row| row.remedy == self && frameworks.contains(row.framework));
        row.map_or(self.plain(), |row| &row.text)
    }

    fn plain(self) -> &'static str {
        match self {
            Remedy::SmallerBatch => {
                "Use a smaller batch, with gradient accumulation to keep the effective size."
            }
            Remedy::SmallerEvaluationBatch => {
                "This step does not train. Give validation or testing a smaller batch."
            }
            Remedy::FewerActivations => {
                "Use smaller inputs, mixed precision or activation checkpointing."
            }
            Remedy::LessState => {
                "Use a smaller model, train fewer of its weights, or use an optimizer with less state."
            }
            Remedy::LessGathered => "Make the buckets or the sharded units smaller.",
            Remedy::SmallerWeights => "Use a smaller model, or load it in lower precision.",
            Remedy::SmallerCache => "Use a shorter context, or fewer sequences at a time.",
            Remedy::SmallerPrefill => {
                "Use fewer sequences at a time, or feed the prompt in pieces."
            }
            Remedy::FewerPredictions => {
                "Reduce each batch first, say with `argmax` or a running metric, or move it to the CPU."
            }
            Remedy::ClearResults => {
                "Keep only what you need: reduce it to a number, move it to the CPU, or clear the container once it has been used."
            }
            Remedy::FusedAttention => {
                "Use `torch.nn.functional.scaled_dot_product_attention(query, key, value)`."
            }
            Remedy::ComputeLess => "Select the part that is used first, and compute only that.",
            Remedy::NoCache => "Do not keep keys and values when no further token is generated.",
            Remedy::NoLayerOutputs => "Keep only the results that are used.",
        }
    }
}
