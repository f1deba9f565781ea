//! Spares a backward call the callback on each node, once that call has repeated itself exactly.
//!
//! That callback tells which node makes each allocation, and how many nodes run. A call is known by
//! the forward work before it. Once several such calls in a row have gone alike, the next is taken
//! to go the same way. Each of its allocations is checked against that, and the first that differs
//! switches the callback back on. Sizes, stacks and lifetimes are always those that were seen.

use rustc_hash::FxHashMap;
use whyoom_trace::SiteId;

use super::sites::mix;
use crate::sys::hooks;

/// A call is spared once this many in a row have gone alike.
const AGREEMENTS: u32 = 16;
/// Even then, one call in this many is watched.
const WATCH_EVERY: u32 = 64;
/// All that is known is forgotten when it has this many calls and allocations.
const MOST_REMEMBERED: usize = 1 << 16;

/// What a backward call's end records: how many nodes it ran, and the ages of the newest and oldest.
pub type Nodes = (u32, Option<(u64, u64)>);

#[derive(Clone, Copy, PartialEq)]
struct Allocation {
    /// A hash of its place and its size.
    key: u64,
    site: SiteId,
}

/// How a call went, the last time that it was watched.
#[derive(Default)]
struct Course {
    allocations: Vec<Allocation>,
    nodes: Nodes,
    /// How many calls in a row have gone so.
    times: u32,
}

#[derive(Default)]
enum Call {
    #[default]
    None,
    /// Its allocations so far.
    Watched(Vec<Allocation>),
    /// How many of the course's allocations it has made.
    Spared(Course, usize),
    /// It has left its course, or runs beside another call. This has the nodes that were expected.
    Unknown(Nodes),
}

#[derive(Default)]
pub struct Repeats {
    /// A hash of the work that has made nodes since the last call began.
    forward: u64,
    /// That hash, for the call in progress.
    key: u64,
    call: Call,
    courses: FxHashMap<u64, Course>,
    remembered: usize,
    are_nodes_unwatched: bool,
}

impl Repeats {
    #[inline]
    pub fn nodes_are_made(&mut self, site: SiteId, nodes: u32, requested: u64) {
        self.forward =
            mix(mix(self.forward, u64::from(site.0) << 32 | u64::from(nodes)), requested);
    }

    /// `is_wanted` says that something else needs this call's nodes.
    pub fn call_starts(&mut self, site: SiteId, nodes: u32, is_wanted: bool) {
        self.nodes_are_made(site, nodes, 0);
        let key = std::mem::take(&mut self.forward);
        if !matches!(self.call, Call::None) {
            return self.lose_track();
        }
        let is_routine =
            |it: &Course| it.times >= AGREEMENTS && !it.times.is_multiple_of(WATCH_EVERY);
        let spares = !is_wanted && self.courses.get(&key).is_some_and(is_routine);
        let course = spares.then(|| self.courses.remove(&key)).flatten();
        self.key = key;
        self.call = course.map_or(Call::Watched(Vec::new()), |course| Call::Spared(course, 0));
        self.watch_nodes(!spares);
    }

    fn watch_nodes(&mut self, on: bool) {
        if std::mem::replace(&mut self.are_nodes_unwatched, !on) == on {
            hooks::watch_nodes(on);
        }
    }

    #[cold]
    fn lose_track(&mut self) {
        self.watch_nodes(true);
        self.call = match &self.call {
            Call::None => Call::None,
            Call::Spared(Course { nodes, .. }, _) | Call::Unknown(nodes) => Call::Unknown(*nodes),
            Call::Watched(_) => Call::Unknown(Nodes::default()),
        };
    }

    /// Whether the running node is unknown, so that a thread's last one is out of date.
    #[inline]
    pub fn are_nodes_unwatched(&self) -> bool {
        self.are_nodes_unwatched
    }

    /// While nodes are unwatched: the site of a request in backward, if it is the one expected.
    #[inline]
    pub fn expected_site(&mut self, key: u64) -> Option<SiteId> {
        if let Call::Spared(course, made) = &mut self.call
            && let Some(expected) = course.allocations.get(*made).filter(|it| it.key == key)
        {
            *made += 1;
            return Some(expected.site);
        }
        self.lose_track();
        None
    }

    /// While nodes are watched: a request in backward.
    #[inline]
    pub fn saw(&mut self, key: u64, site: SiteId) {
        match &mut self.call {
            Call::Watched(all) if all.len() < MOST_REMEMBERED => all.push(Allocation { key, site }),
            Call::Watched(_) => self.lose_track(),
            _ => {}
        }
    }

    /// Takes the nodes that the callback has counted, and returns those to record.
    pub fn call_ends(&mut self, counted: Nodes) -> Nodes {
        let course = match std::mem::take(&mut self.call) {
            Call::None => return counted,
            Call::Unknown(expected) => {
                return if expected.0 > counted.0 { expected } else { counted };
            }
            Call::Spared(course, made) if made < course.allocations.len() => return course.nodes,
            Call::Spared(course, _) => Course { times: course.times.wrapping_add(1), ..course },
            Call::Watched(allocations) => {
                let last = self.courses.remove(&self.key);
                let same = last.filter(|it| it.allocations == allocations && it.nodes == counted);
                self.remembered += if same.is_some() { 0 } else { 1 + allocations.len() };
                Course {
                    allocations,
                    nodes: counted,
                    times: same.map_or(1, |it| it.times.wrapping_add(1)),
                }
            }
        };
        if self.remembered > MOST_REMEMBERED {
            (self.courses, self.remembered) = Default::default();
        }
        let nodes = course.nodes;
        self.courses.insert(self.key, course);
        nodes
    }
}
