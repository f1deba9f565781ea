//! Records what the Python package has found. Python knows a tensor by its address, which is turned
//! into the journal's block here.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use pyo3::{exceptions::PyValueError, prelude::*};
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;
use whyoom_semantics::is_library;
use whyoom_trace::{
    Block, BlockId, Call, Code, Device, Dtype, Fact, File, Gpu, Graph, Held, Holder, Input, Label,
    Mark, Name, NamedTensor, NewBlock, NodeGroup, Note, OperatorName, OwnTotals, Part, Path, Phase,
    Route, Search, Site, SiteId, SourceLine, Text,
    import::{message, snapshot},
};

use super::{
    state::{State, with_state},
    stream,
};

/// -1 for the CPU, the ordinal of a CUDA device, or 256 plus that of another accelerator.
type DeviceNumber = i16;
/// A device, and where a tensor's storage starts.
type Address = (DeviceNumber, u64);

/// Keeps a search within one section of the trace.
const MOST_HOLDERS: usize = 4096;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    [
        wrap_pyfunction!(add_fact, module),
        wrap_pyfunction!(add_mark, module),
        wrap_pyfunction!(add_search, module),
        wrap_pyfunction!(add_graph, module),
        wrap_pyfunction!(add_tensors, module),
        wrap_pyfunction!(add_call, module),
        wrap_pyfunction!(add_earlier_tensor, module),
        wrap_pyfunction!(add_snapshot, module),
        wrap_pyfunction!(name_modules, module),
        wrap_pyfunction!(take_unread_lines, module),
        wrap_pyfunction!(take_unread_packages, module),
        wrap_pyfunction!(unexplained_bytes, module),
        wrap_pyfunction!(is_unseen, module),
        wrap_pyfunction!(was_used_in, module),
        wrap_pyfunction!(module_ids, module),
        wrap_pyfunction!(position, module),
        wrap_pyfunction!(first_own_node_number, module),
        wrap_pyfunction!(counts, module),
        wrap_pyfunction!(add_failure, module),
        wrap_pyfunction!(add_own_totals, module),
        wrap_pyfunction!(followed_devices, module),
    ]
    .into_iter()
    .try_for_each(|function| module.add_function(function?))
}

fn invalid(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// An enum's variant by its name.
pub fn variant<T: DeserializeOwned>(name: &str) -> PyResult<T> {
    serde_json::from_value(name.into()).map_err(invalid)
}

/// The `c10::DeviceType` of the accelerator that is not CUDA. A process has at most one.
static OTHER_TYPE: AtomicU8 = AtomicU8::new(u8::MAX);

pub fn set_other_accelerator(device_types: &[u8]) {
    let other = device_types.iter().find(|&&it| it > Device::CUDA_TYPE);
    other.into_iter().for_each(|&it| OTHER_TYPE.store(it, Relaxed));
}

fn device(number: DeviceNumber) -> Device {
    match number.to_be_bytes() {
        [0, ordinal] => Device::Cuda(ordinal),
        [1, ordinal] => Device::of_type(OTHER_TYPE.load(Relaxed), ordinal),
        _ => Device::Cpu,
    }
}

/// Each part is the name of a link, and the name that it leads to.
fn path(parts: &[(String, String)]) -> PyResult<Path> {
    let part = |(link, name): &(String, String)| {
        Ok(Part { link: variant(link)?, name: name.as_str().into() })
    };
    Ok(Path { parts: parts.iter().map(part).collect::<PyResult<_>>()? })
}

impl State {
    fn block_at(&self, (ordinal, address): Address) -> Option<Block> {
        self.journal.block_at(device(ordinal), address)
    }

    /// Sums by site the blocks that are not in `claimed` yet, and claims them.
    fn claim(
        &self,
        addresses: &[Address],
        through_graph: bool,
        claimed: &mut FxHashSet<BlockId>,
    ) -> Vec<Held> {
        let mut sites: BTreeMap<SiteId, Vec<Block>> = BTreeMap::new();
        let blocks = addresses.iter().filter_map(|&address| self.block_at(address));
        for block in blocks.filter(|block| claimed.insert(block.id)) {
            sites.entry(block.site).or_default().push(block);
        }
        let age = |block: &Block| self.journal.next_block().0 - 1 - block.id.0;
        let held = |(site, blocks): (SiteId, Vec<Block>)| Held {
            site,
            through_graph,
            count: blocks.len() as u64,
            bytes: blocks.iter().map(|block| block.size).sum(),
            age: blocks.iter().map(age).max().unwrap_or(0),
            ids: blocks.iter().map(|block| block.id).collect(),
        };
        sites.into_iter().map(held).collect()
    }
}

/// A [`Fact`] as JSON.
#[pyfunction]
fn add_fact(json: &str) -> PyResult<()> {
    let fact = serde_json::from_str(json).map_err(invalid)?;
    with_state(|state| state.journal.fact(fact));
    Ok(())
}

#[pyfunction]
fn add_mark(label: String) {
    with_state(|state| {
        state
            .journal
            .fact(Fact::Mark(Mark { position: state.journal.position(), label: Label(label) }))
    });
}

/// The fields of `whyoom._search.paths.Holding`, which explains them.
#[derive(FromPyObject)]
struct Holding {
    path: Vec<(String, String)>,
    kind: String,
    unreachable: bool,
    direct: Vec<Address>,
    saved: Vec<Address>,
    visible_bytes: u64,
    length: Option<u64>,
    max_length: Option<u64>,
    nodes: u64,
    oldest_node: Option<u64>,
    writes: Vec<(String, u32, String)>,
    feeds_backward: bool,
    others: Vec<Vec<(String, String)>>,
}

/// A block counts for the first holder that has it directly, or else through a graph.
#[pyfunction]
fn add_search(occasion: &str, finished: bool, holdings: Vec<Holding>) -> PyResult<()> {
    let occasion = variant(occasion)?;
    let describe = |holding: &Holding| {
        let others = holding.others.iter().map(|parts| path(parts)).collect::<PyResult<_>>()?;
        Ok((path(&holding.path)?, others, variant(&holding.kind)?))
    };
    let described = holdings.iter().map(describe).collect::<PyResult<Vec<_>>>()?;
    with_state(|state| {
        let mut claimed = FxHashSet::default();
        let direct: Vec<_> =
            holdings.iter().map(|one| state.claim(&one.direct, false, &mut claimed)).collect();
        let holders = holdings.into_iter().zip(described).zip(direct).map(
            |((found, (path, others, kind)), mut blocks)| {
                blocks.extend(state.claim(&found.saved, true, &mut claimed));
                let writes = found.writes.into_iter().map(|(file, line, source)| SourceLine {
                    file: File(file),
                    line,
                    source: Code(source),
                });
                Holder {
                    path,
                    kind,
                    unreachable: found.unreachable,
                    tensors: found.direct.len() as u64,
                    visible_bytes: found.visible_bytes.min(whyoom_trace::limits::SIZE),
                    length: found.length,
                    max_length: found.max_length,
                    nodes: found.nodes,
                    backwards_since: found
                        .oldest_node
                        .map_or(0, |node| state.nodes.backwards_since(node)),
                    blocks,
                    writes: writes.collect(),
                    feeds_backward: found.feeds_backward,
                    others,
                }
            },
        );
        let mut holders: Vec<_> =
            holders.filter(|holder| holder.nodes > 0 || !holder.blocks.is_empty()).collect();
        if holders.len() > MOST_HOLDERS {
            holders.sort_by_key(|one| {
                Reverse(one.nodes + one.blocks.iter().map(|held| held.bytes).sum::<u64>())
            });
            holders.truncate(MOST_HOLDERS);
        }
        let position = state.journal.position();
        state.journal.fact(Fact::Search(Search { position, occasion, finished, holders }));
    });
    Ok(())
}

/// The bytes of tensors alive, and how many of them are at none of `addresses`.
#[pyfunction]
fn unexplained_bytes(addresses: Vec<Address>) -> (u64, u64) {
    let count = |state: &mut State| {
        let mut explained = FxHashSet::default();
        state.claim(&addresses, false, &mut explained);
        let tensors =
            state.journal.blocks().filter(|block| !state.sites.shapeless.contains(&block.shape));
        tensors.fold((0, 0), |(alive, unexplained), Block { id, size, .. }| {
            (alive + size, unexplained + if explained.contains(&id) { 0 } else { size })
        })
    };
    with_state(count).unwrap_or_default()
}

/// Whether the hooks have recorded no block at this address. In a DataLoader's worker, which has no
/// recording, that is true of every address.
#[pyfunction]
fn is_unseen(address: Address) -> bool {
    with_state(|state| state.has_hooks && state.block_at(address).is_none()).unwrap_or(true)
}

/// Whether an operator was seen to be given one of these tensors in that phase.
#[pyfunction]
fn was_used_in(phase: &str, addresses: Vec<Address>) -> PyResult<bool> {
    let phase = variant(phase)?;
    let was_used = |state: &mut State| {
        addresses.iter().any(|&(ordinal, at)| state.journal.was_used_in(device(ordinal), at, phase))
    };
    Ok(with_state(was_used).unwrap_or(false))
}

/// The trace's ids of those modules that have one. Each is given by its address and its class's.
#[pyfunction]
fn module_ids(modules: Vec<(usize, usize)>) -> Vec<u32> {
    let ids = |state: &mut State| {
        modules.iter().filter_map(|&module| Some(state.sites.module_id(module)?.0)).collect()
    };
    with_state(ids).unwrap_or_default()
}

/// Several threads may have given a lower number to a node, so that it does not tell the node's age.
#[pyfunction]
fn first_own_node_number() -> u64 {
    with_state(|state| state.nodes.first_own_number()).unwrap_or(0)
}

#[pyfunction]
fn position() -> u64 {
    with_state(|state| state.journal.position()).unwrap_or(0)
}

/// A GPU's allocated and reserved bytes.
#[pyfunction]
fn counts(ordinal: u8) -> (u64, u64) {
    let device = Device::Cuda(ordinal);
    with_state(|it| (it.journal.allocated(device), it.journal.segments().reserved(device)))
        .unwrap_or_default()
}

/// The accelerators whose blocks have been seen in operators' results.
#[pyfunction]
fn followed_devices() -> Vec<DeviceNumber> {
    let numbers = |state: &mut State| {
        let mut seen = FxHashSet::default();
        let is_followed = |&number: &DeviceNumber| {
            state.routes.of(device(number)) == Route::Operators && seen.insert(device(number))
        };
        (0..512).filter(is_followed).collect()
    };
    with_state(numbers).unwrap_or_default()
}

/// What a device says of itself. `totals` are its allocated, peak and reserved bytes, and `card` is its name and its capacity.
#[pyfunction]
fn add_own_totals(number: DeviceNumber, totals: [u64; 3], card: Option<(String, u64)>) {
    let [allocated, peak, reserved] = totals.map(|it| it.min(whyoom_trace::limits::SIZE));
    let device = device(number);
    with_state(|State { journal, .. }| {
        if let Some((name, capacity)) = card {
            journal.fact(Fact::Gpu(Gpu { device, name: Text(name), capacity, is_virtual: false }));
        }
        journal.set_reserved(device, reserved.max(journal.allocated(device)));
        let position = journal.position();
        journal.fact(Fact::OwnTotals(OwnTotals { position, device, allocated, peak }));
    });
}

/// An out-of-memory error that no hook has seen. Only an allocator's `message` tells how much was
/// asked for. Each frame, outermost first, is a file, a function, a line and an offset.
#[pyfunction]
fn add_failure(
    py: Python<'_>,
    number: DeviceNumber,
    message: &str,
    frames: Vec<(String, String, u32, u32)>,
) {
    let device = device(number);
    let requested = message::parse(message).ok().and_then(|it| it.figures.requested).unwrap_or(0);
    with_state(|State { journal, sites, .. }| {
        let frame = |(file, function, line, offset): &(String, String, u32, u32)| {
            sites.unread_lines.extend((!is_library(file)).then(|| (file.clone(), *line)));
            journal.frame(file, function, *line, *offset)
        };
        let frames: Vec<_> = frames.iter().map(frame).collect();
        let stack = journal.stack(&frames);
        let site = journal.site(Site { stack, device, ..Site::default() });
        journal.note(Note::OutOfMemory { site, requested, device_free: None });
    });
    if let Device::Cuda(ordinal) = device {
        py.detach(|| stream::sample_devices(Some(ordinal)));
    }
}

/// Each node is its type, its sequence number and its saved tensors, if torch can tell those.
#[pyfunction]
fn add_graph(
    finished: bool,
    nodes: Vec<(String, u64, Option<Vec<Address>>)>,
    parameters: Vec<Address>,
    inputs: Vec<Address>,
) {
    with_state(|state| {
        let mut claimed = FxHashSet::default();
        state.claim(&parameters, false, &mut claimed);
        let inputs_requiring_grad = state.claim(&inputs, false, &mut claimed.clone());
        let mut groups: BTreeMap<(SiteId, String), (u64, Option<u64>)> = BTreeMap::new();
        for (node, number, saved) in nodes {
            let (count, bytes) =
                groups.entry((state.nodes.site_of(number), node)).or_insert((0, Some(0)));
            let saved = saved.map(|saved| state.claim(&saved, true, &mut claimed));
            *count += 1;
            *bytes = bytes
                .zip(saved)
                .map(|(sum, saved)| sum + saved.iter().map(|held| held.bytes).sum::<u64>());
        }
        let groups = groups.into_iter().map(|((site, node), (nodes, saved_bytes))| NodeGroup {
            node: OperatorName(node),
            site,
            nodes,
            saved_bytes,
        });
        let position = state.journal.position();
        state.journal.fact(Fact::Graph(Graph {
            position,
            finished,
            groups: groups.collect(),
            inputs_requiring_grad,
        }));
    });
}

#[pyfunction]
fn add_tensors(tensors: Vec<(String, String, Vec<u64>, Option<Address>)>) -> PyResult<()> {
    for (kind, name, dims, address) in tensors {
        let (kind, name) = (variant(&kind)?, Name(name));
        with_state(|state| {
            let block = address.and_then(|address| state.block_at(address)).map(|block| block.id);
            state.journal.fact(Fact::Tensor(NamedTensor { kind, name, dims, block }));
        });
    }
    Ok(())
}

/// Each of a model's inputs is its dimensions, its dtype and its address.
#[pyfunction]
fn add_call(inputs: Vec<(Vec<u64>, String, Option<Address>)>) {
    with_state(|state| {
        let input = |(dims, dtype, address): (_, String, Option<Address>)| Input {
            dims,
            dtype: Dtype::named(&dtype),
            site: address.and_then(|address| state.block_at(address)).map(|block| block.site),
        };
        let inputs = inputs.into_iter().map(input).collect();
        state.journal.fact(Fact::Call(Call { position: state.journal.position(), inputs }));
    });
}

/// A storage that was allocated before the recording began. `route` is the name of its device's.
#[pyfunction]
fn add_earlier_tensor(
    at: Address,
    size: u64,
    dims: Vec<u64>,
    dtype: &str,
    route: &str,
) -> PyResult<()> {
    let (device, address, route) = (device(at.0), at.1, variant(route)?);
    with_state(|State { journal, sites, routes, .. }| {
        routes.tell(journal, device, route);
        if journal.block_at(device, address).is_none() {
            let site = journal.site(Site { device, phase: Phase::Earlier, ..Site::default() });
            let shape = sites.shape(journal, size, Some((&dims, Dtype::named(dtype))));
            if !device.is_host() {
                journal.reserve_at_least(device, journal.allocated(device) + size);
            }
            journal.alloc(device, address, NewBlock { site, shape, size, nodes: 0 });
        }
    });
    Ok(())
}

/// Catches up with a pickled `torch.cuda.memory._snapshot()`.
#[pyfunction]
fn add_snapshot(pickled: &[u8]) -> PyResult<()> {
    with_state(|state| snapshot::feed(&mut state.journal, pickled))
        .unwrap_or(Ok(()))
        .map_err(invalid)
}

/// Records what the program calls its modules. Each is an address, its class's address and a name.
#[pyfunction]
fn name_modules(modules: Vec<(usize, usize, String)>) {
    with_state(|state| {
        for (address, class, name) in modules {
            let known = state.sites.module_names.get_mut(&(address, class));
            if let Some(module) = known.filter(|module| *module.name != name) {
                module.name = Name(name);
                state.journal.fact(Fact::Module(module.clone()));
            }
        }
    });
}

/// The user's lines that have appeared in stacks since the last call, whose source Python is to
/// add.
#[pyfunction]
fn take_unread_lines() -> Vec<(String, u32)> {
    with_state(|state| state.sites.unread_lines.drain().collect()).unwrap_or_default()
}

/// The installed packages that have appeared in stacks since the last call.
#[pyfunction]
fn take_unread_packages() -> Vec<String> {
    let take = |state: &mut State| {
        let unread = state.sites.packages.iter_mut().filter_map(|(name, is_read)| {
            (!std::mem::replace(is_read, true)).then(|| name.clone())
        });
        unread.collect()
    };
    with_state(take).unwrap_or_default()
}
