//! The names of the UKIs, which are all that tells systemd-boot what to boot.
//!
//! It takes the highest name that has tries left, and counts a try off in the name before it starts the UKI.

const LETTERS: [&str; 2] = ["a", "b"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Committed,
    /// It has one try.
    Armed,
    /// It has none, and so comes after every other.
    Spent,
}

pub struct Entry {
    pub name: String,
    pub generation: u32,
    pub slot: usize,
    pub stage: Stage,
}

impl Entry {
    /// These sort above `cairn-a.efi`, which an image is built with.
    pub fn name(generation: u32, slot: usize, stage: Stage) -> String {
        let tries = match stage {
            Stage::Committed => "",
            Stage::Armed => "+1-0",
            Stage::Spent => "+0-0",
        };
        format!("cairn-v{generation}-{}{tries}.efi", LETTERS[slot])
    }

    /// What a slot's UKI is called while it is written or removed. No loader looks at it.
    pub fn aside(slot: usize) -> String {
        format!("cairn-{}.partial", LETTERS[slot])
    }

    pub fn parse(name: &str) -> Option<Self> {
        let lower = name.to_ascii_lowercase();
        let stem = lower.strip_prefix("cairn-")?.strip_suffix(".efi")?;
        let (id, stage) = match stem.split_once('+') {
            None => (stem, Stage::Committed),
            Some((id, tries)) if tries.starts_with('0') => (id, Stage::Spent),
            Some((id, _)) => (id, Stage::Armed),
        };
        let (generation, letter) = match id.split_once('-') {
            None => (0, id),
            Some((generation, letter)) => (generation.strip_prefix('v')?.parse().ok()?, letter),
        };
        Some(Self { name: name.into(), generation, slot: LETTERS.iter().position(|known| *known == letter)?, stage })
    }
}
