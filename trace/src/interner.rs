//! Numbers the entries of one table, and keeps the table within what a reader accepts.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// An interner remembers at most this many values, which bounds the recorder's memory. A value that
/// it has forgotten gets a second entry when it comes again.
pub const INTERNED: usize = 100_000;
/// The most bytes in each of the five tables. The rest of [`crate::limits::FACT_BYTES`] is for
/// facts.
pub(crate) const TABLE_BYTES: usize = 16 << 20;

pub(crate) struct Interner<T> {
    ids: FxHashMap<T, u32>,
    pub count: u32,
    bytes: usize,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Interner { ids: FxHashMap::default(), count: 0, bytes: 0 }
    }
}

impl<T: Clone + Default + Eq + Hash> Interner<T> {
    /// Forgets all values once there are `most`. It never does once the table is full, or the
    /// coarse values would be added again and again.
    pub fn forget_past(&mut self, most: usize) {
        if !self.is_full() && self.ids.len() >= most {
            self.ids.clear();
        }
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= TABLE_BYTES
    }

    /// The id of `value`, which is added to `unwritten` if it is new. `bytes` is at least what it
    /// takes in the file.
    ///
    /// Once the table is full, a new value is replaced by its `coarse` form. There must be few such
    /// forms.
    pub fn intern(
        &mut self,
        mut value: T,
        bytes: usize,
        coarse: impl FnOnce(T) -> T,
        unwritten: &mut Vec<T>,
    ) -> u32 {
        self.forget_past(INTERNED);
        if self.is_full() && !self.ids.contains_key(&value) {
            value = coarse(value);
        }
        if value == T::default() {
            return 0;
        }
        *self.ids.entry(value).or_insert_with_key(|value| {
            unwritten.push(value.clone());
            (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
            self.count
        })
    }
}
