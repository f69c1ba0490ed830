//! UKIs and boot disks, as they are measured, booted and upgraded.

use std::hint::black_box;

use cairn_host::partitions;
use cairn_image::elf::static_program;
use cairn_image::measure::measure;
use cairn_model::Digest;
use cairn_slots::{Manifest, Slots};
use cairnd::init::verity;

use super::disks::{MemoryFile, SECTOR, disks, mend_checksums, root_hash, uki};
use super::{Parser, Target, fitted, laid_out};

pub const TARGET: Target = Target {
    name: "image",
    parsers: &[
        Parser { run: |input| measure(&MemoryFile::new(input).path).is_ok(), seeds: || vec![uki()], captures: &[] },
        Parser { run: |input| measure(&disk(input).path).is_ok(), seeds: disks, captures: &[] },
        Parser { run: upgrade, seeds: disks, captures: &[] },
        Parser { run: |input| verity::parse(&fitted(input)).is_some(), seeds: verity_superblocks, captures: &[] },
        Parser { run: |input| static_program(input).is_ok(), seeds: agents, captures: &[] },
    ],
};

fn disk(input: &[u8]) -> MemoryFile {
    let mut bytes = input.to_vec();
    mend_checksums(&mut bytes);
    MemoryFile::new(&bytes)
}

/// Writes the other slot, starts from it, and discards the first.
fn upgrade(input: &[u8]) -> bool {
    let (disk, content) = (disk(input).file, [7_u8; 602]);
    black_box(partitions::number_in_table(&disk, SECTOR as u64, [2; 16]));
    let manifest = Manifest { root_hash: Digest([9; 32]), lengths: [1, 1, 600], digest: Digest::of(content) };
    let armed = Slots::open(&disk, root_hash()).and_then(|old| {
        old.write(&manifest, &mut content.as_slice())?;
        old.arm()
    });
    let done = armed.and_then(|()| Slots::open(&disk, manifest.root_hash)).and_then(|new| {
        new.commit()?;
        new.discard()?;
        new.other()
    });
    done.is_ok_and(|other| other.is_none())
}

fn verity_superblocks() -> Vec<Vec<u8>> {
    vec![laid_out(120, &[(0, b"verity"), (72, &[1]), (80, &[32])])]
}

/// An x86-64 ELF file with one segment.
fn agents() -> Vec<Vec<u8>> {
    vec![laid_out(120, &[(0, b"\x7fELF\x02\x01\x01"), (18, &[62]), (32, &[64]), (54, &[56]), (56, &[1]), (64, &[1])])]
}
