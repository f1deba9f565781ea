//! Sizes as people read and type them. Every unit is binary: `1GB` means 1024³ bytes, as `1GiB`
//! does.

use std::{fmt, str::FromStr};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub u64);

const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0 < 1024 {
            return f.pad(&format!("{} B", self.0));
        }
        let power = self.0.ilog2() / 10;
        let value = self.0 as f64 / 1024f64.powi(power as i32);
        let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
        f.pad(&format!("{value:.decimals$} {}", UNITS[power as usize - 1]))
    }
}

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("{text:?} is not a size; write one like 12GiB, 500MB or 1.5G");
        let lower = text.trim().to_lowercase();
        let digits = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
        let (number, unit) = lower.split_at(digits);
        let power = match unit.trim() {
            "" | "b" | "byte" | "bytes" => 0,
            unit => {
                let letter = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
                1 + ["k", "m", "g", "t", "p", "e"]
                    .iter()
                    .position(|&l| l == letter)
                    .ok_or_else(wrong)?
            }
        };
        let value = number.parse::<f64>().map_err(|_| wrong())? * 1024f64.powi(power as i32);
        if value >= u64::MAX as f64 {
            return Err(wrong());
        }
        Ok(Bytes(value.round() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_is_binary() {
        for text in ["12GiB", "12 GB", "12g", " 12288 mb ", "12884901888"] {
            assert_eq!(text.parse(), Ok(Bytes(12 << 30)), "{text}");
        }
        assert_eq!("1.5G".parse(), Ok(Bytes(3 << 29)));
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "GB", "-1G", "1,5G", "1.2.3", "12 apples", "99999999999e"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_with_three_digits() {
        let printed = [0, 1023, 1536, 25 << 20, 300 << 30].map(|n| Bytes(n).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "1.50 KiB", "25.0 MiB", "300 GiB"]);
    }
}
