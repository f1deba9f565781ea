//! Finds a GPU by what people call it, or by what nvidia-smi prints.

use crate::{GPUS, Gpu};

const BRANDS: [&str; 6] = ["nvidia", "geforce", "tesla", "quadro", "rtx", "gtx"];
/// These tell a card's socket or cooling, and not its chip or its memory.
const BUILDS: [&str; 15] = [
    "sxm",
    "sxm2",
    "sxm3",
    "sxm4",
    "sxm5",
    "pcie",
    "dgxs",
    "hbm3",
    "gpu",
    "generation",
    "blackwell",
    "server",
    "workstation",
    "edition",
    "design",
];
const GIB: u64 = 1 << 30;

fn words(name: &str) -> Vec<String> {
    let name = name.to_lowercase().replace("with max-q", " ").replace("max-q", " ");
    let name = BRANDS.iter().fold(name, |name, brand| name.replace(brand, " "));
    name.split([' ', '-', '_']).filter(|word| !word.is_empty()).map(String::from).collect()
}

/// `Tesla V100-SXM2-32GB` is of the family `v100`, and has 32 GB. So has `v100 32`.
fn family_and_size(name: &str) -> (String, Option<u64>) {
    let (mut family, mut size) = (String::new(), None);
    for word in words(name) {
        let number = word.trim_end_matches(['g', 'b']);
        match number.parse().ok().filter(|_| !family.is_empty() && number.len() <= 3) {
            Some(gigabytes) => size = Some(gigabytes),
            None if word == "gb" || BUILDS.contains(&&*word) => {}
            None => family += &word,
        }
    }
    (family, size)
}

fn family(name: &str) -> impl Iterator<Item = Gpu> {
    let (wanted, size) = family_and_size(name);
    // CUDA reports up to an eighth less than the box says.
    let has_size = move |gpu: &Gpu| {
        size.is_none_or(|size| (size * GIB / 8 * 7..=size * GIB).contains(&gpu.capacity))
    };
    let is_socketed = name.to_lowercase().contains("sxm");
    let all = GPUS.into_iter().filter(move |gpu| !(is_socketed && gpu.name.ends_with("PCIe")));
    all.filter(move |gpu| family_and_size(gpu.name).0 == wanted).filter(has_size)
}

/// Case, spaces, dashes and brands do not matter. If several cards go by the name, this is the
/// smallest, since what fits that fits the others. A name from the table means its own row.
/// Max-Q stands for the laptop's card, if there is one.
pub fn named(name: &str) -> Option<Gpu> {
    let laptop =
        name.to_lowercase().replace("with max-q design", "max-q").replace("max-q", "laptop");
    by_name(&laptop).or(by_name(name))
}

fn by_name(name: &str) -> Option<Gpu> {
    let is_called = |text: &str| words(text).concat() == words(name).concat();
    let called_so = GPUS.into_iter().filter(|gpu| is_called(gpu.name) || is_called(gpu.model));
    (GPUS.into_iter().find(|gpu| gpu.name.eq_ignore_ascii_case(name)))
        .or(called_so.min_by_key(|gpu| gpu.capacity))
        .or(family(name).min_by_key(|gpu| gpu.capacity))
}

/// The card of a trace, whose capacity tells two cards of one name apart.
pub fn recorded_as(model: &str, capacity: Option<u64>) -> Option<Gpu> {
    let taken = named(model)?;
    let namesakes = GPUS.into_iter().filter(|gpu| gpu.model == taken.model);
    namesakes.min_by_key(|gpu| gpu.capacity.abs_diff(capacity.unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(cases: &[(&str, &str)]) {
        for &(given, taken) in cases {
            assert_eq!(named(given).map(|gpu| gpu.name), Some(taken), "{given}");
        }
    }

    #[test]
    fn names_are_forgiving() {
        check(&[
            ("A100 80", "A100-80GB"),
            ("a10080gb", "A100-80GB"),
            ("4090", "RTX-4090"),
            ("rtx4060ti 16 GB", "RTX-4060-Ti-16GB"),
            ("RTX 3060 12GB", "RTX-3060"),
            ("4060 laptop", "RTX-4060-Laptop"),
            ("RTX 4090 Max-Q", "RTX-4090-Laptop"),
            ("H100 SXM", "H100"),
            ("tesla t4", "T4"),
            ("a10", "A10"),
        ]);
        for unknown in ["", "rtx", "A1", "GTX-980", "A100 24GB", "NVIDIA RTX A4000 Laptop GPU"] {
            assert_eq!(named(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn names_are_taken_as_nvidia_smi_prints_them() {
        check(&[
            ("Tesla V100-SXM2-32GB", "V100-32GB"),
            ("NVIDIA A100 80GB PCIe", "A100-80GB"),
            ("NVIDIA A100-PCIE-40GB", "A100-40GB"),
            ("NVIDIA H100 PCIe", "H100-PCIe"),
            ("NVIDIA H100 80GB HBM3", "H100"),
            ("NVIDIA GeForce GTX 1650 with Max-Q Design", "GTX-1650"),
            ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "RTX-3050-Laptop-6GB"),
            ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX-PRO-6000"),
        ]);
    }

    #[test]
    fn an_ambiguous_name_takes_the_smaller_card() {
        check(&[
            ("a100", "A100-40GB"),
            ("NVIDIA GeForce RTX 4060 Ti", "RTX-4060-Ti-8GB"),
            ("RTX 5060 Ti", "RTX-5060-Ti-8GB"),
            ("NVIDIA GeForce RTX 3060", "RTX-3060-8GB"),
            ("RTX 6000", "Quadro-RTX-6000"),
            ("GTX 1060", "GTX-1060-3GB"),
        ]);
    }

    #[test]
    fn each_gpu_is_found_by_its_own_name_and_from_its_trace() {
        for gpu in GPUS {
            assert_eq!(named(gpu.name), Some(gpu));
            assert_eq!(recorded_as(gpu.model, Some(gpu.capacity)), Some(gpu));
        }
    }
}
