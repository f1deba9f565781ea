//! Writes small traces by hand, so that a test of the model or of a rule needs no torch.
//!
//! Lines stand for statements of one script. Every block is on `cuda:0`.

use std::collections::BTreeMap;

use whyoom_trace::*;

use crate::run::Run;

const DEVICE: Device = Device::Cuda(0);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tensor(u64);

#[derive(Default)]
pub struct Program {
    journal: Journal,
    batches: Vec<whyoom_trace::Batch>,
    tensors: u64,
    /// The caller first.
    frames: Vec<FrameId>,
    phase: Phase,
    grad_enabled: bool,
    module: ModuleId,
    holders: BTreeMap<Path, (Holder, Vec<(Tensor, bool)>)>,
    weights: Vec<Tensor>,
    gradients: Vec<Tensor>,
    ending: Option<Ending>,
    operator_calls: u64,
}

impl Program {
    /// Recorded with hooks, and with every read watched.
    pub fn new() -> Self {
        let mut environment = Environment::of(Origin::Hooks);
        environment.capabilities.push(Capability::Reads);
        let mut program = Program::from(environment);
        program.journal.start_watching();
        program
    }

    /// With a model of this many bytes.
    pub fn training(weights: u64) -> Self {
        let mut program = Program::new();
        program.build_model(1, weights);
        program
    }

    pub fn fact(&mut self, fact: Fact) -> &mut Self {
        self.journal.fact(fact);
        self
    }

    pub fn note(&mut self, note: Note) -> &mut Self {
        self.journal.note(note);
        self
    }

    pub fn position(&self) -> Position {
        self.journal.position()
    }

    /// Goes to a line of the script.
    pub fn line(&mut self, line: u32) -> &mut Self {
        self.frames = vec![self.journal.frame("train.py", "<module>", line, line)];
        (self.phase, self.grad_enabled, self.module) = (Phase::Forward, false, ModuleId::NONE);
        self
    }

    /// Goes on into a function of torch's.
    pub fn inside(&mut self, file: &str, function: &str, line: u32) -> &mut Self {
        let frame =
            self.journal.frame(&format!("site-packages/torch/{file}"), function, line, line);
        self.frames.push(frame);
        self
    }

    pub fn phase(&mut self, phase: Phase) -> &mut Self {
        self.phase = phase;
        self
    }

    pub fn site(&mut self, op: &str) -> SiteId {
        let (stack, op) = (self.journal.stack(&self.frames), self.journal.text(op));
        let Program { phase, grad_enabled, module, .. } = *self;
        self.journal.site(Site {
            stack,
            device: DEVICE,
            stream: 0,
            phase,
            grad_enabled,
            module,
            op,
        })
    }

    pub fn alloc(&mut self, op: &str, bytes: u64) -> Tensor {
        self.alloc_dims(op, &[bytes / 4])
    }

    pub fn alloc_shaped(&mut self, op: &str, shape: Shape) -> Tensor {
        let (site, size, nodes) = (self.site(op), shape.requested, u32::from(self.grad_enabled));
        let shape = self.journal.shape(shape);
        self.tensors += 1;
        self.journal.alloc(DEVICE, self.tensors << 40, NewBlock { site, shape, size, nodes });
        Tensor(self.tensors << 40)
    }

    pub fn read(&mut self, tensors: &[Tensor]) {
        tensors.iter().for_each(|&tensor| self.read_part(tensor, u64::MAX));
    }

    /// Of float32.
    pub fn alloc_dims(&mut self, op: &str, dims: &[u64]) -> Tensor {
        self.alloc_shaped(op, float32(dims))
    }

    /// Makes a float32 tensor from views of others, and notes that dataflow. In a backward pass,
    /// `forward` is the call that it differentiates. Returns the call's number too.
    pub fn compute(
        &mut self,
        op: &str,
        inputs: &[(Tensor, Vec<u64>)],
        dims: &[u64],
        forward: Option<u64>,
    ) -> (Tensor, u64) {
        let (result, number) = (self.alloc_dims(op, dims), self.operator_calls);
        let next_block = self.journal.next_block();
        let view = |(tensor, dims): &(Tensor, Vec<u64>)| View {
            age: self.journal.block_at(DEVICE, tensor.0).map_or(0, |it| next_block.0 - it.id.0),
            shape: self.journal.shape(Shape { dims: Some(dims.clone()), ..Shape::default() }),
        };
        let call = OperatorCall {
            inputs: inputs.iter().map(view).collect(),
            made: vec![1],
            forward: forward.map_or(0, |forward| number - forward),
            ..OperatorCall::default()
        };
        let (operators, calls) = (vec![op.into()], vec![call]);
        self.fact(Fact::Dataflow(Dataflow { first_call: number, next_block, operators, calls }));
        self.operator_calls += 1;
        (result, number)
    }

    /// Makes a tensor from a column and a row, whose blocks were allocated with these dimensions.
    pub fn broadcast(&mut self, op: &str, operands: [&[u64]; 2], result: &[u64]) -> Tensor {
        let (site, elements) = (self.site(op), operands[0].iter().product());
        let [first, second, made] =
            [operands[0], operands[1], result].map(|dims| self.journal.shape(float32(dims)));
        self.fact(Fact::Broadcast(Broadcast {
            site,
            elements,
            operands: vec![
                Operand { dimensions: 2, block: first },
                Operand { dimensions: 1, block: second },
            ],
            result: made,
        }));
        self.alloc_dims(op, result)
    }

    pub fn read_part(&mut self, tensor: Tensor, elements: u64) {
        self.journal.read(DEVICE, tensor.0);
        self.journal.span(DEVICE, tensor.0, elements, self.phase);
    }

    pub fn free(&mut self, tensors: &[Tensor]) {
        tensors.iter().for_each(|tensor| self.journal.free(DEVICE, tensor.0));
        for (_, held) in self.holders.values_mut() {
            held.retain(|(tensor, _)| !tensors.contains(tensor));
        }
    }

    /// Makes the global variable `name`, written at `line`, hold a tensor until it is freed.
    pub fn hold(
        &mut self,
        name: &str,
        line: u32,
        tensor: Tensor,
        through_graph: bool,
    ) -> &mut Holder {
        let path = Path::new([(Link::Root, name)]);
        let writes = vec![SourceLine { file: "train.py".into(), line, source: Code::default() }];
        let (holder, held) = self
            .holders
            .entry(path.clone())
            .or_insert((Holder { path, writes, ..Holder::default() }, Vec::new()));
        held.push((tensor, through_graph));
        holder.nodes += u64::from(through_graph);
        holder
    }

    /// Notes what each variable holds now.
    pub fn search(&mut self) {
        self.search_on(Occasion::Schedule);
    }

    pub fn search_on(&mut self, occasion: Occasion) {
        let holders = self.holders.values().map(|(holder, held)| {
            let mut sites: BTreeMap<(SiteId, bool), Vec<Block>> = BTreeMap::new();
            for (block, through_graph) in
                held.iter().filter_map(|one| Some((self.journal.block_at(DEVICE, one.0.0)?, one.1)))
            {
                sites.entry((block.site, through_graph)).or_default().push(block);
            }
            let blocks = sites.into_iter().map(|((site, through_graph), blocks)| Held {
                site,
                through_graph,
                count: blocks.len() as u64,
                bytes: blocks.iter().map(|block| block.size).sum(),
                age: 0,
                ids: blocks.iter().map(|block| block.id).collect(),
            });
            let blocks: Vec<Held> = blocks.collect();
            let visible_bytes = blocks.iter().map(|held| held.bytes).sum();
            Holder { blocks, visible_bytes, ..holder.clone() }
        });
        let search = Search {
            position: self.position(),
            occasion,
            finished: true,
            holders: holders.collect(),
        };
        self.fact(Fact::Search(search));
    }

    pub fn build_model(&mut self, line: u32, bytes: u64) -> Tensor {
        let weight = self
            .line(line)
            .inside("nn/modules/linear.py", "__init__", 1)
            .alloc("aten::empty", bytes);
        self.hold("model", line, weight, false).kind = TensorKind::Parameter;
        self.weights = vec![weight];
        weight
    }

    /// Builds a model in the variable `name`, which the program's calls do not read.
    pub fn build_other_model(&mut self, name: &str, line: u32, bytes: u64) -> Tensor {
        let weight = self
            .line(line)
            .inside("nn/modules/linear.py", "__init__", 1)
            .alloc("aten::empty", bytes);
        let holder = self.hold(name, line, weight, false);
        holder.path = Path::new([(Link::Root, name), (Link::Call, "parameters")]);
        holder.kind = TensorKind::FrozenParameter;
        weight
    }

    /// Adds a weight to the model, which a search has seen under each of these names.
    pub fn add_weight(&mut self, names: &[&str], bytes: u64) -> Tensor {
        let weight =
            self.line(1).inside("nn/modules/linear.py", "__init__", 1).alloc("aten::empty", bytes);
        let block = self.journal.block_at(DEVICE, weight.0).map(|block| block.id);
        for &name in names {
            let (kind, dims) = (TensorKind::Parameter, vec![bytes / 4]);
            self.fact(Fact::Tensor(NamedTensor { kind, name: name.into(), dims, block }));
        }
        self.weights.push(weight);
        weight
    }

    /// Enters a call of the model, which reads its weights.
    pub fn call(&mut self, line: u32, grad_enabled: bool) -> &mut Self {
        self.line(line).inside("nn/modules/module.py", "_call_impl", 1).note(Note::ModelCall);
        (self.grad_enabled, self.module) = (grad_enabled, ModuleId(1));
        self.read(&self.weights.clone());
        self
    }

    pub fn module(&mut self, module: u32) -> &mut Self {
        self.module = ModuleId(module);
        self
    }

    /// Reads `saved`, makes a gradient for the model, and unless the graph is retained, frees `saved`.
    pub fn backward(&mut self, line: u32, saved: &[Tensor], retain_graph: bool) {
        self.backward_with(line, saved, retain_graph, |_| {});
    }

    /// Runs `more` once the gradients are made.
    pub fn backward_with(
        &mut self,
        line: u32,
        saved: &[Tensor],
        retain_graph: bool,
        more: impl FnOnce(&mut Self),
    ) {
        let options = BackwardOptions { retain_graph, create_graph: false, accumulates: true };
        let site = self.line(line).inside("_tensor.py", "backward", 1).site("");
        self.note(Note::BackwardStart { site, nodes: 0, options }).phase(Phase::Backward);
        for weight in self.weights.clone() {
            let bytes = self.journal.block_at(DEVICE, weight.0).map_or(0, |block| block.size);
            let gradient = self.alloc("MmBackward0", bytes);
            self.gradients.push(gradient);
        }
        more(self);
        self.read(&[saved, &self.weights].concat());
        self.free(if retain_graph { &[] } else { saved });
        self.note(Note::BackwardEnd {
            nodes_run: saved.len() as u32,
            ages: Some((0, saved.len().saturating_sub(1) as u64)),
        });
    }

    /// Plain SGD, and then `zero_grad()`.
    pub fn optimize(&mut self, line: u32) {
        let site = self
            .line(line)
            .inside("optim/optimizer.py", "wrapper", 1)
            .phase(Phase::Optimizer)
            .site("");
        let gradients = std::mem::take(&mut self.gradients);
        let used = [&gradients[..], &self.weights].concat();
        self.note(Note::OptimizerStart { site }).read(&used);
        self.note(Note::OptimizerEnd).free(&gradients);
    }

    /// A healthy training step, on lines 11 to 13.
    pub fn train(&mut self, activations: u64) {
        let saved = self.call(11, true).alloc("aten::linear", activations);
        self.backward(12, &[saved], false);
        self.optimize(13);
    }

    /// Runs `step` with each index, and notes holders and reads after it.
    pub fn steps(mut self, count: u64, mut step: impl FnMut(&mut Self, u64)) -> Self {
        for index in 0..count {
            step(&mut self, index);
            self.search();
            self.list_reads();
        }
        self
    }

    pub fn reserve(&mut self, size: u64) -> &mut Self {
        self.note(Note::Reserve(Segment {
            device: DEVICE,
            address: 1 << 60,
            size,
            stream: 0,
            expandable: false,
        }))
    }

    /// Dies at the current line.
    pub fn run_out(&mut self, requested: u64) {
        let site = self.site("aten::empty");
        self.note(Note::OutOfMemory { site, requested, device_free: Some(0) }).search();
        self.ending = Some(Ending::OutOfMemory);
    }

    pub fn ending(self, ending: Ending) -> Self {
        Program { ending: Some(ending), ..self }
    }

    pub fn on_gpu_of(mut self, capacity: u64) -> Self {
        self.fact(Fact::Gpu(Gpu { device: DEVICE, capacity, ..Gpu::default() }));
        self
    }

    /// Ends a window of reads, or starts the next.
    pub fn watch_reads(&mut self, watches: bool) {
        self.journal.list_reads();
        if watches { self.journal.start_watching() } else { self.journal.stop_watching() }
    }

    /// What the recorder would write now.
    pub fn take_batch(&mut self, ends_span: bool) -> whyoom_trace::Batch {
        let batch = self.journal.take_batch();
        if ends_span {
            self.journal.start_span();
        }
        batch
    }

    /// Notes when each live block was last read.
    pub fn list_reads(&mut self) {
        self.journal.list_reads();
    }

    /// Ends a span, which the recorder may have dropped from a long run.
    pub fn end_span(&mut self, is_kept: bool) {
        let mut batch = self.take_batch(true);
        if !is_kept {
            (batch.checkpoint, batch.events) = Default::default();
        }
        self.batches.push(batch);
    }

    pub fn finish(mut self) -> Run {
        self.journal.list_reads();
        let mut writer = Writer::deflate(1);
        self.batches.iter().for_each(|batch| writer.write(batch).expect("it writes to memory"));
        let trace = self.journal.finish(writer, self.ending.unwrap_or(Ending::Finished));
        Run::new(trace.expect("a journal writes sound traces"), &mut |_| {}).expect("a sound trace")
    }
}

fn float32(dims: &[u64]) -> Shape {
    Shape {
        requested: 4 * dims.iter().product::<u64>(),
        dims: Some(dims.into()),
        dtype: Dtype::FLOAT32,
    }
}

impl From<Environment> for Program {
    /// With no reads watched.
    fn from(environment: Environment) -> Self {
        let mut program = Program::default();
        program.fact(Fact::Environment(environment));
        program
    }
}
