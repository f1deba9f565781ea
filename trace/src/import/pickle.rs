//! Reads the data-only part of Python's pickle format, protocols 2 to 5.
//!
//! It cannot run code: there is no notion of a class or a call here, and opcodes that need one
//! are refused by name. Containers live in one arena and are shared by index, so a value that the
//! pickle repeats through its memo is never expanded, and nesting costs no stack.

use crate::{Error, Result, limits};

/// A value of the pickle. Each `u32` is an index into one of the [`Pickle`]'s lists, which keeps a
/// value to eight bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    None,
    Bool(bool),
    Int(u32),
    Text(u32),
    /// A list, tuple or set.
    List(u32),
    /// Keys and values alternate.
    Dict(u32),
    /// A float. No field that is read from a snapshot has one.
    Other,
}

pub struct Pickle<'a> {
    input: &'a [u8],
    containers: Vec<Vec<Value>>,
    numbers: Vec<i64>,
    texts: Vec<&'a [u8]>,
    pub root: Value,
}

const CUT: Error = Error::Damaged("the pickle is cut short");
const MALFORMED: Error = Error::Damaged("the pickle is malformed");

impl<'a> Pickle<'a> {
    pub fn parse(input: &'a [u8]) -> Result<Self> {
        let mut machine = Machine { input, ..Machine::default() };
        let root = machine.run()?;
        let Machine { containers, numbers, texts, .. } = machine;
        Ok(Pickle { input, containers, numbers, texts, root })
    }

    /// The length of the input in bytes. A pickle has no more values than this, unless it shares
    /// some.
    pub fn size(&self) -> usize {
        self.input.len()
    }

    pub fn items(&self, value: Value) -> &[Value] {
        match value {
            Value::List(index) => &self.containers[index as usize],
            _ => &[],
        }
    }

    pub fn bytes(&self, value: Value) -> &'a [u8] {
        match value {
            Value::Text(index) => self.texts[index as usize],
            _ => &[],
        }
    }

    /// A dictionary's value for `key`, or `Value::None`.
    pub fn get(&self, dict: Value, key: &str) -> Value {
        // No dictionary in a snapshot has more keys. The bound keeps a huge one, shared many times,
        // from being slow to scan.
        const MOST_KEYS: usize = 64;
        let Value::Dict(index) = dict else { return Value::None };
        let mut pairs = self.containers[index as usize].chunks_exact(2).take(MOST_KEYS);
        pairs.find(|pair| self.bytes(pair[0]) == key.as_bytes()).map_or(Value::None, |pair| pair[1])
    }

    pub fn text(&self, dict: Value, key: &str) -> &'a str {
        let bytes = self.bytes(self.get(dict, key));
        std::str::from_utf8(&bytes[..bytes.len().min(limits::TEXT_BYTES)]).unwrap_or("?")
    }

    pub fn number(&self, dict: Value, key: &str) -> Option<u64> {
        self.integer(self.get(dict, key))
    }

    pub fn integer(&self, value: Value) -> Option<u64> {
        match value {
            Value::Int(index) => Some(self.numbers[index as usize] as u64),
            _ => None,
        }
    }

    pub fn list(&self, dict: Value, key: &str) -> &[Value] {
        self.items(self.get(dict, key))
    }
}

/// The pickle format's stack machine.
#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    at: usize,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    containers: Vec<Vec<Value>>,
    numbers: Vec<i64>,
    texts: Vec<&'a [u8]>,
}

impl<'a> Machine<'a> {
    fn run(&mut self) -> Result<Value> {
        for _ in 0..limits::PICKLE_VALUES {
            match self.uint(1)? as u8 {
                b'.' => return self.stack.pop().ok_or(MALFORMED),
                opcode => self.step(opcode)?,
            }
            if self.containers.len() + self.texts.len() > limits::PICKLE_OBJECTS {
                return Err(limits::too_many("objects in a pickle", limits::PICKLE_OBJECTS));
            }
            if self.stack.len() + self.marks.len() > limits::PICKLE_STACK {
                return Err(limits::too_many(
                    "unfinished values in a pickle",
                    limits::PICKLE_STACK,
                ));
            }
        }
        Err(limits::too_many("values in a pickle", limits::PICKLE_VALUES))
    }

    #[inline]
    fn step(&mut self, opcode: u8) -> Result<()> {
        let value = match opcode {
            0x80 => return self.take(1).map(drop), // PROTO
            0x95 => return self.take(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            0x94 => return self.remember(self.memo.len() as u64), // MEMOIZE
            // BINPUT and LONG_BINPUT
            b'q' => return self.uint(1).and_then(|slot| self.remember(slot)),
            b'r' => return self.uint(4).and_then(|slot| self.remember(slot)),
            // APPEND, SETITEM, and their forms for many items
            b'a' => return self.extend(self.last(1)?),
            b's' => return self.extend(self.last(2)?),
            b'e' | b'u' | 0x90 => return self.mark().and_then(|from| self.extend(from)),
            // BINGET and LONG_BINGET
            b'h' => self.recall(1)?,
            b'j' => self.recall(4)?,
            b'N' => Value::None,
            0x88 => Value::Bool(true),
            0x89 => Value::Bool(false),
            // Integers of fixed widths, then of any length, then a float
            b'K' => self.uint(1).map(|number| self.number(number as i64))?,
            b'M' => self.uint(2).map(|number| self.number(number as i64))?,
            b'J' => self.uint(4).map(|number| self.number((number as i32).into()))?,
            0x8a => self.long(1)?,
            0x8b => self.long(4)?,
            b'G' => self.take(8).map(|_| Value::Other)?,
            // Strings and bytes, by the width of their length
            0x8c | b'U' | b'C' => self.text(1)?,
            b'X' | b'T' | b'B' => self.text(4)?,
            0x8d | 0x8e | 0x96 => self.text(8)?,
            // Empty containers, tuples of one to three, and containers of all since the last MARK
            b'}' => Value::Dict(self.container(self.stack.len())),
            b']' | b')' | 0x8f => Value::List(self.container(self.stack.len())),
            0x85..=0x87 => Value::List(self.container(self.last(usize::from(opcode - 0x84))?)),
            b't' | b'l' | 0x91 => self.mark().map(|from| Value::List(self.container(from)))?,
            b'd' => self.mark().map(|from| Value::Dict(self.container(from)))?,
            _ => return Err(code_opcode(opcode).map_or(MALFORMED, Error::UnsafePickle)),
        };
        self.stack.push(value);
        Ok(())
    }

    #[inline]
    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let count = usize::try_from(count).unwrap_or(usize::MAX);
        let Some(bytes) = self.input[self.at..].get(..count) else { return Err(CUT) };
        self.at += count;
        Ok(bytes)
    }

    #[inline]
    fn uint(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Reads an integer of any length, and keeps its low 64 bits. An address with its top bit set
    /// takes nine bytes, of which the last is zero.
    fn long(&mut self, width: u64) -> Result<Value> {
        let length = self.uint(width)?;
        let bytes = self.take(length)?;
        let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
        let low = bytes.iter().take(8).rev();
        Ok(self.number(low.fold(sign, |number, &byte| number << 8 | i64::from(byte))))
    }

    fn number(&mut self, number: i64) -> Value {
        self.numbers.push(number);
        Value::Int(self.numbers.len() as u32 - 1)
    }

    fn text(&mut self, width: u64) -> Result<Value> {
        let length = self.uint(width)?;
        let text = self.take(length)?;
        self.texts.push(text);
        Ok(Value::Text(self.texts.len() as u32 - 1))
    }

    fn recall(&mut self, width: u64) -> Result<Value> {
        let slot = self.uint(width)? as usize;
        self.memo.get(slot).copied().ok_or(MALFORMED)
    }

    /// Stores the top of the stack in the memo. Picklers fill the memo in order, from slot 0 or 1,
    /// so a slot far ahead is an error.
    fn remember(&mut self, slot: u64) -> Result<()> {
        let (Some(&top), slot) = (self.stack.last(), slot as usize) else { return Err(MALFORMED) };
        if slot > self.memo.len() + 1 {
            return Err(MALFORMED);
        }
        self.memo.resize(self.memo.len().max(slot + 1), Value::None);
        self.memo[slot] = top;
        Ok(())
    }

    /// Where on the stack the last MARK was.
    fn mark(&mut self) -> Result<usize> {
        self.marks.pop().filter(|&from| from <= self.stack.len()).ok_or(MALFORMED)
    }

    /// Where on the stack its top `count` values start.
    fn last(&self, count: usize) -> Result<usize> {
        self.stack.len().checked_sub(count).ok_or(MALFORMED)
    }

    /// Moves the values from `from` on into a new container.
    fn container(&mut self, from: usize) -> u32 {
        self.containers.push(self.stack.drain(from..).collect());
        self.containers.len() as u32 - 1
    }

    /// Moves the values from `from` on into the container just below them.
    fn extend(&mut self, from: usize) -> Result<()> {
        let Some(&(Value::List(index) | Value::Dict(index))) = self.stack[..from].last() else {
            return Err(MALFORMED);
        };
        self.containers[index as usize].extend(self.stack.drain(from..));
        Ok(())
    }
}

/// The opcode's name, if it is one that loads or runs code.
fn code_opcode(opcode: u8) -> Option<&'static str> {
    Some(match opcode {
        b'c' => "GLOBAL",
        0x93 => "STACK_GLOBAL",
        b'R' => "REDUCE",
        b'b' => "BUILD",
        b'i' => "INST",
        b'o' => "OBJ",
        0x81 => "NEWOBJ",
        0x92 => "NEWOBJ_EX",
        0x82 => "EXT1",
        0x83 => "EXT2",
        0x84 => "EXT4",
        b'P' => "PERSID",
        b'Q' => "BINPERSID",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_opcode_that_loads_code_is_refused_by_name() {
        let refusal = Pickle::parse(b"\x80\x02ccollections\nOrderedDict\n)R.").err();
        assert_eq!(refusal, Some(Error::UnsafePickle("GLOBAL")));
    }

    #[test]
    fn an_address_of_nine_bytes_keeps_its_value() {
        let pickle = Pickle::parse(b"\x80\x04}\x8c\x01a\x8a\x09\0\0\0\0\0\0\0\xff\0s.").unwrap();
        assert_eq!(pickle.number(pickle.root, "a"), Some(0xff << 56));
    }

    #[test]
    fn deep_nesting_costs_no_stack() {
        let nested = [&b"\x80\x02N"[..], &[0x85; 1_000_000], b"."].concat();
        let pickle = Pickle::parse(&nested).unwrap();
        assert_eq!(pickle.items(pickle.root).len(), 1);
    }
}
