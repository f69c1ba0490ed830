//! The two slots of a boot disk. Whichever write is the last before a power cut, the running slot still boots.
//!
//! An image is known by its root hash. The disk is the host's, so what it says only ever decides what is tried next.

mod entry;
mod esp;
mod payload;
pub mod table;

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use cairn_model::{Digest, Invalid};
use entry::{Entry, Stage};
use esp::Esp;
pub use esp::Window;
use sha2::{Digest as _, Sha256};

use crate::table::Table;
pub use payload::Payload;

const CHUNK_BYTES: usize = 1 << 20;
/// It is held in memory, and two must fit the ESP.
const MAX_UKI_BYTES: u64 = 120 << 20;

/// Every write goes through [`Self::put`].
pub trait Disk {
    fn file(&self) -> &File;
    fn put(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
}

impl Disk for File {
    fn file(&self) -> &File {
        self
    }

    fn put(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }
}

/// Announces an image's root, verity tree and UKI, which follow in that order.
#[derive(Clone, Copy)]
pub struct Manifest {
    pub root_hash: Digest,
    /// The zeros that end a partition are left out.
    pub lengths: [u64; 3],
    /// The digest of all three together.
    pub digest: Digest,
}

pub struct Slots<'a> {
    disk: &'a dyn Disk,
    table: Table,
    esp: Esp<'a>,
    slots: [Slot; 2],
    running: usize,
}

struct Slot {
    /// What its partitions' UUIDs spell.
    root_hash: Digest,
    /// Its root and its verity tree.
    extents: [Range<u64>; 2],
}

/// The root hash on a kernel's command line.
pub fn root_hash(cmdline: &str) -> Option<Digest> {
    cmdline.split_whitespace().find_map(|word| word.strip_prefix("roothash="))?.parse().ok()
}

impl<'a> Slots<'a> {
    pub fn open(disk: &'a dyn Disk, running: Digest) -> Result<Self> {
        let table = Table::read(&mut disk.file().try_clone()?)?;
        let (range, slots) = table::layout(&table)?;
        let running = slots.iter().position(|slot| slot.root_hash == running);
        let running = running.context("neither slot of the disk has the image's root")?;
        Ok(Self { disk, table, esp: Esp { disk, range }, slots, running })
    }

    /// Whether the next boot would be of the other slot, since this one was booted once and not committed.
    pub fn is_on_trial(&self) -> Result<bool> {
        Ok(!self.is_committed(self.running)? && self.is_committed(self.idle())?)
    }

    /// The image in the other slot.
    pub fn other(&self) -> Result<Option<Digest>> {
        Ok(self.entries(self.idle())?.first().map(|_| self.slots[self.idle()].root_hash))
    }

    /// Fills the other slot. It is not booted before [`Self::arm`].
    pub fn write(&self, manifest: &Manifest, content: &mut dyn Read) -> Result<()> {
        let (slot, [root, verity, uki]) = (&self.slots[self.idle()], manifest.lengths);
        ensure!(manifest.root_hash != self.slots[self.running].root_hash, Invalid("this image runs already".into()));
        let fits = slot.extents.iter().zip([root, verity]).all(|(extent, length)| length <= extent.end - extent.start);
        ensure!(fits && uki <= MAX_UKI_BYTES, Invalid("the image is larger than a slot of this disk".into()));
        self.discard()?;

        let mut hash = Sha256::new();
        let mut take = |length: u64| {
            let mut bytes = vec![0; usize::try_from(length)?];
            content.read_exact(&mut bytes).context("the image did not arrive in full")?;
            hash.update(&bytes);
            anyhow::Ok(bytes)
        };
        let mut held = vec![0; CHUNK_BYTES];
        for (extent, length) in slot.extents.iter().zip([root, verity]) {
            for chunk in chunks(extent.clone()) {
                let size = (chunk.end - chunk.start) as usize;
                let mut bytes = take((extent.start + length).clamp(chunk.start, chunk.end) - chunk.start)?;
                bytes.extend_from_slice(&vec![0; size - bytes.len()]);
                // Most of a slot is zeros, and a sparse disk should stay so.
                self.disk.file().read_exact_at(&mut held[..size], chunk.start)?;
                if bytes[..] != held[..size] {
                    self.disk.put(&bytes, chunk.start)?;
                }
            }
        }
        let uki = take(uki)?;
        let arrived = Digest(hash.finalize().into());
        ensure!(arrived == manifest.digest, Invalid("the image that arrived is not the one that was announced".into()));
        self.disk.file().sync_data()?;

        table::set_uuids(self.disk, &self.table, slot, manifest.root_hash)?;
        let aside = Entry::aside(self.idle());
        self.esp.create(&aside, &uki)?;
        ensure!(self.esp.read(&aside)? == uki, "the EFI system partition does not keep what is written to it");
        self.esp.rename(&aside, &Entry::name(self.next_generation()?, self.idle(), Stage::Spent))
    }

    /// Makes the other slot boot next, and only once.
    pub fn arm(&self) -> Result<()> {
        self.check_idle_is_spare()?;
        let entry = self.entries(self.idle())?.pop().context("the other slot is empty")?;
        self.esp.rename(&entry.name, &Entry::name(self.next_generation()?, self.idle(), Stage::Armed))
    }

    /// Makes the running slot the one that boots from now on.
    pub fn commit(&self) -> Result<()> {
        if self.is_committed(self.running)? {
            return Ok(());
        }
        let entry = self.entries(self.running)?.pop().context("the running slot has no UKI")?;
        self.esp.rename(&entry.name, &Entry::name(entry.generation, self.running, Stage::Committed))
    }

    /// Takes the other slot's UKI away.
    pub fn discard(&self) -> Result<()> {
        self.check_idle_is_spare()?;
        let aside = Entry::aside(self.idle());
        if self.esp.names()?.contains(&aside) {
            self.esp.remove(&aside)?;
        }
        // Renamed first, so that a file that is half gone is never one to boot.
        for entry in self.entries(self.idle())? {
            self.esp.rename(&entry.name, &aside)?;
            self.esp.remove(&aside)?;
        }
        Ok(())
    }

    fn check_idle_is_spare(&self) -> Result<()> {
        ensure!(self.is_committed(self.running)?, "the running slot is not committed, so the other is its way back");
        Ok(())
    }

    fn is_committed(&self, slot: usize) -> Result<bool> {
        Ok(self.entries(slot)?.iter().any(|entry| entry.stage == Stage::Committed))
    }

    fn next_generation(&self) -> Result<u32> {
        let last = self.esp.names()?.iter().filter_map(|name| Some(Entry::parse(name)?.generation)).max();
        last.unwrap_or(0).checked_add(1).context("the names in the EFI system partition are damaged")
    }

    fn entries(&self, slot: usize) -> Result<Vec<Entry>> {
        Ok(self.esp.names()?.iter().filter_map(|name| Entry::parse(name)).filter(|entry| entry.slot == slot).collect())
    }

    fn idle(&self) -> usize {
        1 - self.running
    }
}

fn chunks(extent: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = extent.end;
    extent.step_by(CHUNK_BYTES).map(move |start| start..end.min(start.saturating_add(CHUNK_BYTES as u64)))
}
