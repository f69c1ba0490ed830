//! The partitions of a disk image, and whether stretches of two disks are equal.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cairn_slots::table::Table;
use gpt::partition_types::{EFI, LINUX_ROOT_X64};

use super::unpack::Format;

const CHUNK_BYTES: u64 = 1 << 20;

pub struct Disk {
    pub path: PathBuf,
    pub partitions: BTreeMap<u32, Partition>,
    file: File,
    /// What no partition covers.
    gaps: Vec<Range<u64>>,
}

pub struct Partition {
    pub name: String,
    pub bytes: Range<u64>,
    /// Absent if it holds no files.
    pub format: Option<Format>,
}

impl Disk {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let table = Table::read(&mut file)?;
        let mut partitions = BTreeMap::new();
        for (&number, entry) in &table.partitions {
            let formats = [(EFI, Format::Esp), (LINUX_ROOT_X64, Format::Root)];
            let format = formats.into_iter().find(|(kind, _)| *kind == entry.part_type_guid).map(|(_, format)| format);
            partitions.insert(number, Partition { name: entry.name.clone(), bytes: table.bytes(entry)?, format });
        }

        let mut used: Vec<_> = partitions.values().map(|partition| partition.bytes.clone()).collect();
        used.sort_by_key(|range| range.start);
        let (length, mut gaps, mut position) = (file.metadata()?.len(), Vec::new(), 0);
        for range in used.into_iter().chain(std::iter::once(length..length)) {
            ensure!(position <= range.start && range.start <= range.end, "it is cut short, or its partitions overlap");
            gaps.push(position..range.start);
            position = range.end;
        }
        Ok(Self { path: path.into(), partitions, file, gaps })
    }

    pub fn same_outside_partitions(&self, other: &Self) -> Result<bool> {
        self.gaps.iter().try_fold(self.gaps == other.gaps, |same, gap| Ok(same && self.same_bytes(gap, other, gap)?))
    }

    pub fn same_bytes(&self, ours: &Range<u64>, other: &Self, theirs: &Range<u64>) -> Result<bool> {
        let length = ours.end - ours.start;
        if length != theirs.end - theirs.start {
            return Ok(false);
        }
        let (mut a, mut b) = (Vec::new(), Vec::new());
        for offset in (0..length).step_by(CHUNK_BYTES as usize) {
            for (disk, start, chunk) in [(self, ours.start, &mut a), (other, theirs.start, &mut b)] {
                chunk.resize(CHUNK_BYTES.min(length - offset) as usize, 0);
                let read = disk.file.read_exact_at(chunk, start + offset);
                read.with_context(|| format!("cannot read {}", disk.path.display()))?;
            }
            if a != b {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
