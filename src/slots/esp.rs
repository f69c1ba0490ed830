//! The folder of UKIs in the EFI system partition. Each change is made in memory, then written and synced.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use fatfs::{Date, DateTime, Dir, FileSystem, FsOptions, Time, TimeProvider};

use super::{Disk, MAX_UKI_BYTES};

const FOLDER: &str = "EFI/Linux";
const SECTOR: usize = 512;
const MAX_NAMES: usize = 64;
/// Enough for the largest UKI in the smallest clusters. It ends a chain of clusters that loops.
const MAX_STEPS: u64 = 3 << 20;
/// Ends it sooner in a small partition. An entry of 32 bytes takes a dozen steps, and a change passes it four times.
const STEPS_PER_BYTE: u64 = 2;

/// Changed sectors, by their offset on the disk.
type Sectors = BTreeMap<u64, [u8; SECTOR]>;

pub struct Esp<'a> {
    pub disk: &'a dyn Disk,
    pub range: Range<u64>,
}

impl Esp<'_> {
    pub fn names(&self) -> Result<Vec<String>> {
        let listed = self.open(|folder| {
            let names = folder.iter().take(MAX_NAMES).map(|entry| entry.map(|entry| entry.file_name()));
            names.collect::<io::Result<Vec<String>>>()
        });
        Ok(listed?.0)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(|folder| folder.open_file(name)?.take(MAX_UKI_BYTES + 1).read_to_end(&mut bytes))?;
        Ok(bytes)
    }

    pub fn create(&self, name: &str, content: &[u8]) -> Result<()> {
        self.change(|folder| {
            let mut file = folder.create_file(name)?;
            file.write_all(content)?;
            file.flush()
        })
    }

    pub fn rename(&self, old: &str, new: &str) -> Result<()> {
        self.change(|folder| folder.rename(old, folder, new))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        self.change(|folder| folder.remove(name))
    }

    /// In each sector that is written, what belongs to other files stays as it was.
    fn change(&self, work: impl FnOnce(&Dir<&mut Window>) -> io::Result<()>) -> Result<()> {
        let mut runs: Vec<(u64, Vec<u8>)> = Vec::new();
        for (offset, sector) in self.open(work)?.1 {
            match runs.last_mut() {
                Some((start, bytes)) if *start + bytes.len() as u64 == offset => bytes.extend_from_slice(&sector),
                _ => runs.push((offset, sector.to_vec())),
            }
        }
        let written = runs.iter().try_for_each(|(start, bytes)| self.disk.put(bytes, *start));
        written.and_then(|()| self.disk.file().sync_data()).context("cannot write the EFI system partition")
    }

    fn open<T>(&self, work: impl FnOnce(&Dir<&mut Window>) -> io::Result<T>) -> Result<(T, Sectors)> {
        let mut window = Window::new(self.disk.file(), self.range.clone(), self.range.end - self.range.start);
        let value = FileSystem::new(&mut window, FsOptions::new().time_provider(&FirstDay)).and_then(|file_system| {
            let value = work(&file_system.root_dir().open_dir(FOLDER)?)?;
            file_system.unmount().map(|()| value)
        });
        Ok((value.context("cannot use the EFI system partition")?, window.changed))
    }
}

/// EDK II does not rename a file whose dates are invalid, as fatfs's own are. A try would then never be counted.
#[derive(Debug)]
struct FirstDay;

impl TimeProvider for FirstDay {
    fn get_current_date(&self) -> Date {
        Date { year: 1980, month: 1, day: 1 }
    }

    fn get_current_date_time(&self) -> DateTime {
        DateTime { date: self.get_current_date(), time: Time { hour: 0, min: 0, sec: 0, millis: 0 } }
    }
}

/// A partition as a stream for fatfs. What is written to it stays in memory.
pub struct Window<'a> {
    file: &'a File,
    range: Range<u64>,
    changed: Sectors,
    position: u64,
    steps_left: u64,
}

impl<'a> Window<'a> {
    /// `present` is how many of the partition's bytes the file really has. It bounds the work on a damaged one.
    pub fn new(file: &'a File, range: Range<u64>, present: u64) -> Self {
        let steps_left = MAX_STEPS.min(present.saturating_add(1).saturating_mul(STEPS_PER_BYTE));
        Self { file, range, changed: Sectors::new(), position: 0, steps_left }
    }

    /// Moves on within one sector. Returns where that is, what it holds, and the part that was passed.
    fn step(&mut self, wanted: usize) -> io::Result<(u64, [u8; SECTOR], Range<usize>)> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or_else(|| io::Error::other("its clusters form a loop"))?;
        let within = (self.position % SECTOR as u64) as usize;
        let offset = self.range.start.saturating_add(self.position - within as u64);
        if offset >= self.range.end {
            return Err(io::Error::other("it points outside itself"));
        }
        let mut sector = [0; SECTOR];
        match self.changed.get(&offset) {
            Some(changed) => sector = *changed,
            None => self.file.read_exact_at(&mut sector, offset).map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => io::Error::other("the image is cut short"),
                _ => error,
            })?,
        }
        let length = wanted.min(SECTOR - within);
        self.position += length as u64;
        Ok((offset, sector, within..within + length))
    }
}

impl Read for Window<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (_, sector, part) = self.step(buffer.len())?;
        let length = part.len();
        buffer[..length].copy_from_slice(&sector[part]);
        Ok(length)
    }
}

impl Write for Window<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let (offset, mut sector, part) = self.step(buffer.len())?;
        let length = part.len();
        sector[part].copy_from_slice(&buffer[..length]);
        self.changed.insert(offset, sector);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Window<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.range.end.saturating_sub(self.range.start).checked_add_signed(step),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
