//! Says in what two images differ: partitions, UKI sections and files.

mod unpack;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cairn_model::{Digest, Invalid};
use cairn_os::files;
use cairn_slots::table::Table;
use gpt::partition_types::{EFI, LINUX_ROOT_X64};
use serde::Serialize;
use unpack::{ESP, Format, INITRAMFS, ROOT, Unpacked, unpack};

use super::measure::pe::Program;
use super::measure::{MAX_PROGRAM_BYTES, image_file};

const CHUNK_BYTES: u64 = 1 << 20;
/// Sections that are shown as they are.
const TEXT_SECTIONS: [&str; 2] = [".cmdline", ".uname"];
/// Stands for a difference that no section or file explains.
const OTHER_BYTES: &str = "(other bytes)";

#[derive(Debug, Default, Serialize)]
pub struct Comparison {
    pub same: bool,
    /// One is a disk and the other a bare UKI, so no more than the UKIs were compared.
    pub uki_only: bool,
    pub differences: Vec<Difference>,
    /// Why the files of some part could not be compared.
    pub unread: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    /// `disk`, `esp`, `uki`, `initramfs` or `root`.
    pub part: &'static str,
    pub name: String,
    /// `added`, `removed` or `changed`, from A to B.
    pub change: &'static str,
    /// What each image has there, if that can be put in a line.
    pub a: Option<String>,
    pub b: Option<String>,
}

/// What there is under each name.
type Listing = BTreeMap<String, String>;

enum Image {
    Uki(Vec<u8>),
    Disk(Disk),
}

/// Each is a disk image, a UKI, or a folder that holds `cairn.raw`.
pub fn compare(a: &Path, b: &Path, progress: &dyn Fn(&str)) -> Result<Comparison> {
    let mut differ = Differ { progress, found: Comparison::default() };
    match [open(a)?, open(b)?] {
        [Image::Disk(a), Image::Disk(b)] => differ.disks(&a, &b)?,
        [a, b] => {
            differ.found.uki_only = matches!(a, Image::Disk(_)) || matches!(b, Image::Disk(_));
            differ.ukis(&[differ.uki_of(a)?, differ.uki_of(b)?])?;
        }
    }
    Ok(Comparison { same: differ.found.differences.is_empty(), ..differ.found })
}

fn open(path: &Path) -> Result<Image, Invalid> {
    let path = image_file(path)?;
    let attempt = || {
        if !files::starts_with(&path, b"MZ")? {
            return Disk::open(&path).map(Image::Disk);
        }
        read_uki(&path).map(Image::Uki)
    };
    attempt().map_err(|error| Invalid(format!("cannot compare {}: {error:#}", path.display())))
}

struct Differ<'a> {
    progress: &'a dyn Fn(&str),
    found: Comparison,
}

impl Differ<'_> {
    fn disks(&mut self, a: &Disk, b: &Disk) -> Result<()> {
        if !a.same_outside_partitions(b)? {
            self.note("disk", "partition table", "changed");
        }
        for number in BTreeSet::from_iter(a.partitions.keys().chain(b.partitions.keys())) {
            let (in_a, in_b) = match (a.partitions.get(number), b.partitions.get(number)) {
                (Some(in_a), Some(in_b)) => (in_a, in_b),
                (in_a, _) => {
                    self.note("disk", &format!("partition {number}"), if in_a.is_some() { "removed" } else { "added" });
                    continue;
                }
            };
            if a.same_bytes(&in_a.bytes, b, &in_b.bytes)? {
                continue;
            }
            self.note("disk", &format!("partition {number} ({})", in_b.name), "changed");
            let Some(format) = in_b.format else { continue };
            let sources = [(&*a.path, in_a.bytes.start), (&*b.path, in_b.bytes.start)];
            if let Some([in_a, in_b]) = self.files(format, sources)?.filter(|_| format == ESP) {
                match uki_in(&in_a).and_then(|uki| Ok([uki, uki_in(&in_b)?])) {
                    Ok(ukis) => self.ukis(&ukis)?,
                    Err(error) => self.found.unread.push(format!("uki: {error:#}")),
                }
            }
        }
        Ok(())
    }

    fn uki_of(&self, image: Image) -> Result<Vec<u8>> {
        let disk = match image {
            Image::Uki(uki) => return Ok(uki),
            Image::Disk(disk) => disk,
        };
        let invalid = |error| Invalid(format!("cannot find the UKI in {}: {error:#}", disk.path.display()));
        let esp = disk.partitions.values().find(|partition| partition.format == Some(ESP));
        let esp = esp.context("it has no EFI system partition").map_err(invalid)?;
        let unpacked = unpack(ESP, &disk.path, esp.bytes.start, self.progress)?;
        Ok(unpacked.and_then(|esp| uki_in(&esp)).map_err(invalid)?)
    }

    fn ukis(&mut self, [a, b]: &[Vec<u8>; 2]) -> Result<()> {
        if a == b {
            return Ok(());
        }
        let (a, b) = (sections(a)?, sections(b)?);
        let describe = |(name, data): (&String, &&[u8])| match TEXT_SECTIONS.contains(&name.as_str()) {
            true if let Ok(text) = str::from_utf8(data) => (name.clone(), text.to_owned()),
            _ => (name.clone(), format!("sha256:{}", Digest::of(data))),
        };
        self.listings("uki", &a.iter().map(describe).collect(), &b.iter().map(describe).collect());
        if let (Some(a), Some(b)) = (a.get(".initrd"), b.get(".initrd"))
            && a != b
        {
            let scratch = unpack::scratch()?;
            let [path_a, path_b] = ["a", "b"].map(|name| scratch.path().join(name));
            fs::write(&path_a, a)?;
            fs::write(&path_b, b)?;
            self.files(INITRAMFS, [(&path_a, 0), (&path_b, 0)])?;
        }
        Ok(())
    }

    /// Compares two file systems whose bytes differ, and returns them if both could be unpacked.
    fn files(&mut self, format: Format, [a, b]: [(&Path, u64); 2]) -> Result<Option<[Unpacked; 2]>> {
        match (unpack(format, a.0, a.1, self.progress)?, unpack(format, b.0, b.1, self.progress)?) {
            (Ok(a), Ok(b)) => {
                self.listings(format.part, &a.listing, &b.listing);
                return Ok(Some([a, b]));
            }
            (Err(error), _) => self.found.unread.push(format!("{} of A: {error:#}", format.part)),
            (_, Err(error)) => self.found.unread.push(format!("{} of B: {error:#}", format.part)),
        }
        Ok(None)
    }

    /// For two things whose bytes differ, so it always finds something.
    fn listings(&mut self, part: &'static str, in_a: &Listing, in_b: &Listing) {
        if in_a == in_b {
            self.note(part, OTHER_BYTES, "changed");
        }
        for name in BTreeSet::from_iter(in_a.keys().chain(in_b.keys())) {
            let (a, b) = (in_a.get(name).cloned(), in_b.get(name).cloned());
            let change = match (&a, &b) {
                _ if a == b => continue,
                (None, _) => "added",
                (_, None) => "removed",
                _ => "changed",
            };
            self.found.differences.push(Difference { part, name: name.clone(), change, a, b });
        }
    }

    fn note(&mut self, part: &'static str, name: &str, change: &'static str) {
        self.found.differences.push(Difference { part, name: name.into(), change, a: None, b: None });
    }
}

/// The first in `EFI/Linux`, or else the program that firmware starts.
fn uki_in(esp: &Unpacked) -> Result<Vec<u8>> {
    let listed = super::tree::list(&esp.folder)?;
    let find = |prefix: &str| {
        let is_it = |path: &str| path.starts_with(prefix) && path.ends_with(".efi");
        listed.iter().find(|(path, found)| found.is_file() && is_it(&path.to_string_lossy().to_lowercase()))
    };
    let (path, _) = find("efi/linux/").or_else(|| find("efi/boot/bootx64")).context("the ESP has no UKI")?;
    read_uki(&esp.folder.join(path))
}

fn read_uki(path: &Path) -> Result<Vec<u8>> {
    let uki = files::read(path, MAX_PROGRAM_BYTES)?;
    sections(&uki)?;
    Ok(uki)
}

/// A name that recurs, as in a UKI with several profiles, gets its position added.
fn sections(uki: &[u8]) -> Result<BTreeMap<String, &[u8]>> {
    let mut sections = BTreeMap::new();
    for (position, section) in Program::parse("the UKI", uki)?.headers().iter().enumerate() {
        let mut name = String::from_utf8_lossy(section.raw_name()).into_owned();
        if sections.contains_key(&name) {
            name += &format!(" (section {position})");
        }
        sections.insert(name, section.pe_data(uki).context("the UKI is cut short or damaged")?);
    }
    Ok(sections)
}

struct Disk {
    path: PathBuf,
    partitions: BTreeMap<u32, Partition>,
    file: File,
    /// What no partition covers.
    gaps: Vec<Range<u64>>,
}

struct Partition {
    name: String,
    bytes: Range<u64>,
    /// Absent if it holds no files.
    format: Option<Format>,
}

impl Disk {
    fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let table = Table::read(&mut file)?;
        let mut partitions = BTreeMap::new();
        for (&number, entry) in &table.partitions {
            let formats = [(EFI, ESP), (LINUX_ROOT_X64, ROOT)];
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

    fn same_outside_partitions(&self, other: &Self) -> Result<bool> {
        self.gaps.iter().try_fold(self.gaps == other.gaps, |same, gap| Ok(same && self.same_bytes(gap, other, gap)?))
    }

    fn same_bytes(&self, ours: &Range<u64>, other: &Self, theirs: &Range<u64>) -> Result<bool> {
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
