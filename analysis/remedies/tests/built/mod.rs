//! Writes the trace of a small language model's training, with its dataflow, and without torch.

use std::rc::Rc;

use whyoom_model::{
    builder::{Program, Tensor},
    run::Run,
};
use whyoom_trace::*;

const WIDTH: u64 = 320;
const VOCABULARY: u64 = 5000;
const LAYERS: u32 = 4;
const STEPS: u64 = 5;

/// A tensor, with the dimensions that it is viewed in.
type Viewed = (Tensor, Vec<u64>);

#[derive(Clone)]
pub struct Training {
    pub batch: u64,
    pub tokens: u64,
    /// The major number of the card's compute capability.
    pub generation: u32,
    /// A library's file that calls the model, as a framework does.
    pub caller: Option<&'static str>,
    pub features: Vec<Feature>,
    /// Each step's logits are kept in a list.
    pub leaks: bool,
    /// A DataLoader states the batch size.
    pub has_loader: bool,
}

impl Default for Training {
    fn default() -> Self {
        Training {
            batch: 6,
            tokens: 250,
            generation: 8,
            caller: None,
            features: Vec::new(),
            leaks: false,
            has_loader: true,
        }
    }
}

/// What backward needs to know of a forward call.
struct Node {
    call: u64,
    inputs: Vec<Viewed>,
    result: Tensor,
    saved: Vec<Viewed>,
}

struct Step<'a> {
    program: &'a mut Program,
    weights: &'a [Viewed],
    weights_used: usize,
    nodes: Vec<Node>,
}

impl Step<'_> {
    fn run(&mut self, op: &str, inputs: Vec<Viewed>, dims: &[u64]) -> Viewed {
        let (result, call) = self.program.compute(&format!("aten::{op}"), &inputs, dims, None);
        let saved = match op {
            "relu" | "softmax" | "log_softmax" => vec![(result, dims.to_vec())],
            "add" | "embedding" => Vec::new(),
            _ => inputs.clone(),
        };
        self.nodes.push(Node { call, inputs, result, saved });
        (result, dims.to_vec())
    }

    fn layer(&mut self, op: &str, input: &Viewed) -> Viewed {
        let weight = self.weights[self.weights_used].clone();
        self.weights_used += 1;
        let width = weight.1[usize::from(op == "embedding")];
        let (batch, tokens) = (input.1[0], input.1[1]);
        let result = self.run(op, vec![input.clone(), weight], &[batch * tokens, width]);
        (result.0, vec![batch, tokens, width])
    }

    /// Frees the results that no node saved, as the end of a function does.
    fn drop_locals(&mut self, first_node: usize, kept: Tensor) {
        let is_saved = |it: &Tensor| {
            self.nodes.iter().any(|node| node.saved.iter().any(|saved| saved.0 == *it))
        };
        let results = self.nodes[first_node..].iter().map(|node| node.result);
        let locals: Vec<Tensor> = results.filter(|it| *it != kept && !is_saved(it)).collect();
        self.program.free(&locals);
    }

    fn block(&mut self, x: &Viewed) -> Viewed {
        let (first, [batch, tokens]) = (self.nodes.len(), [x.1[0], x.1[1]]);
        let (query, key) = (self.layer("linear", x), self.layer("linear", x));
        let transposed = (key.0, vec![batch, WIDTH, tokens]);
        let scores = self.run("matmul", vec![query, transposed], &[batch, tokens, tokens]);
        let weights = self.run("softmax", vec![scores], &[batch, tokens, tokens]);
        let attended = self.run("matmul", vec![weights, x.clone()], &x.1);
        let wide = self.layer("linear", &attended);
        let active = self.run("relu", vec![wide.clone()], &wide.1);
        let narrow = self.layer("linear", &active);
        let sum = self.run("add", vec![x.clone(), narrow], &x.1);
        self.drop_locals(first, sum.0);
        sum
    }

    /// Each node makes a gradient for each input, and frees what no earlier node saved. Returns
    /// the weights' gradients.
    fn backward(&mut self) -> Vec<Tensor> {
        let site = self.program.line(12).inside("_tensor.py", "backward", 1).site("");
        let options = BackwardOptions { accumulates: true, ..BackwardOptions::default() };
        self.program.note(Note::BackwardStart { site, nodes: 0, options }).phase(Phase::Backward);
        let is_weight = |it: &Viewed| self.weights.iter().any(|weight| weight.0 == it.0);
        let (mut incoming, mut of_weights, count) =
            (Vec::<Viewed>::new(), Vec::new(), self.nodes.len());
        while let Some(node) = self.nodes.pop() {
            let mut outgoing = Vec::new();
            for (nth, input) in
                node.inputs.iter().enumerate().filter(|(_, it)| it.1.len() > 2 || is_weight(it))
            {
                // The gradient of a product's one factor needs only the other.
                let saved = node
                    .saved
                    .iter()
                    .enumerate()
                    .filter(|(other, _)| node.saved.len() == 1 || *other != nth);
                let read: Vec<Viewed> =
                    incoming.iter().chain(saved.map(|it| it.1)).cloned().collect();
                let gradient = self.program.compute("aten::mm", &read, &input.1, Some(node.call)).0;
                if is_weight(input) {
                    of_weights.push(gradient)
                } else {
                    outgoing.push((gradient, input.1.clone()))
                }
            }
            let is_needed = |it: &Viewed| {
                is_weight(it)
                    || self.nodes.iter().any(|node| node.saved.iter().any(|saved| saved.0 == it.0))
            };
            let done = std::mem::replace(&mut incoming, outgoing)
                .into_iter()
                .chain(node.saved.into_iter().filter(|it| !is_needed(it)));
            self.program.free(&done.map(|it| it.0).collect::<Vec<_>>());
        }
        self.program
            .note(Note::BackwardEnd { nodes_run: count as u32, ages: Some((0, count as u64 - 1)) });
        of_weights
    }
}

impl Training {
    pub fn run(&self) -> Rc<Run> {
        let (mut program, device) = (Program::new(), Device::Cuda(0));
        program.fact(Fact::Generation(Generation { device, major: self.generation, minor: 0 }));
        self.features.iter().for_each(|&feature| _ = program.fact(Fact::Feature(feature)));
        if self.has_loader {
            program.fact(Fact::BatchSize(self.batch));
        }
        let of_block = [[WIDTH, WIDTH], [WIDTH, WIDTH], [4 * WIDTH, WIDTH], [WIDTH, 4 * WIDTH]];
        let shapes = [[VOCABULARY, WIDTH]].into_iter().chain((0..LAYERS).flat_map(|_| of_block));
        let mut weights: Vec<Viewed> = Vec::new();
        for dims in shapes.chain([[VOCABULARY, WIDTH]]) {
            let weight = program
                .line(1)
                .inside("nn/modules/linear.py", "__init__", 1)
                .alloc_dims("aten::empty", &dims);
            program.hold("model", 1, weight, false).kind = TensorKind::Parameter;
            weights.push((weight, dims.into()));
        }
        for layer in 0..LAYERS {
            let name = format!("model.blocks.{layer}.inner").as_str().into();
            program.fact(Fact::Module(Module {
                id: ModuleId(2 + layer),
                class: "Block".into(),
                name,
            }));
        }
        Rc::new(program.steps(STEPS, |program, index| self.step(program, &weights, index)).finish())
    }

    fn step(&self, program: &mut Program, weights: &[Viewed], index: u64) {
        let dims = vec![self.batch, self.tokens];
        let shape = Shape {
            requested: 8 * self.batch * self.tokens,
            dims: Some(dims.clone()),
            dtype: Dtype::named("int64"),
        };
        let ids = program.line(10).alloc_shaped("aten::randint", shape.clone());
        let inputs = vec![Input { dims: dims.clone(), dtype: shape.dtype, site: None }];
        program.fact(Fact::Call(Call { position: program.position() + 2, inputs })).call(11, true);
        self.caller.into_iter().for_each(|file| _ = program.inside(file, "forward", 1));
        let mut step = Step { program, weights, weights_used: 0, nodes: Vec::new() };
        let mut x = step.layer("embedding", &(ids, dims));
        for layer in 0..LAYERS {
            step.program.module(2 + layer);
            x = step.block(&x);
        }
        step.program.module(1);
        let logits = step.layer("linear", &x);
        step.run("log_softmax", vec![logits.clone()], &logits.1);
        if self.leaks {
            step.program.hold("outputs", 11, logits.0, false);
        } else {
            step.program.free(&[logits.0]);
        }
        let gradients = step.backward();
        let site = program
            .line(13)
            .inside("optim/optimizer.py", "wrapper", 1)
            .phase(Phase::Optimizer)
            .site("");
        program.note(Note::OptimizerStart { site });
        for (_, dims) in weights.iter().chain(weights).filter(|_| index == 0) {
            program.alloc_dims("aten::zeros_like", dims);
        }
        program.note(Note::OptimizerEnd).free(&[&gradients[..], &[ids]].concat());
    }
}
