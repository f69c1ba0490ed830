//! The two slots, on disk images.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;
use cairn_slots::{Disk, Manifest, Payload, Slots};
use tempfile::TempDir;

use crate::support::boot_disk::{self, root_hash};

/// The third is shorter than the first, whose slot it takes.
const IMAGES: [&str; 3] = ["a long old one", "the second", "new"];

struct Machine {
    folder: TempDir,
    running: &'static str,
}

/// A disk that loses its power after so many writes, in the middle of the next.
struct Failing {
    file: File,
    writes_left: Cell<usize>,
}

impl Disk for Failing {
    fn file(&self) -> &File {
        &self.file
    }

    fn put(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let Some(left) = self.writes_left.get().checked_sub(1) else {
            self.file.write_all_at(&bytes[..bytes.len() / 1024 * 512], offset)?;
            return Err(io::Error::other("the power is cut"));
        };
        self.writes_left.set(left);
        self.file.write_all_at(bytes, offset)
    }
}

impl Machine {
    fn new() -> Self {
        let machine = Self { folder: TempDir::new().unwrap(), running: IMAGES[0] };
        for name in IMAGES {
            boot_disk::make(&machine.folder.path().join(name), name, b"a loader", &uki(name));
        }
        fs::copy(machine.folder.path().join(IMAGES[0]), machine.path()).unwrap();
        machine
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("disk")
    }

    fn file(&self) -> File {
        File::options().read(true).write(true).open(self.path()).unwrap()
    }

    fn slots<T>(&self, work: impl FnOnce(&Slots) -> Result<T>) -> Result<T> {
        let file = self.file();
        let slots = Slots::open(&file, root_hash(self.running))?;
        work(&slots)
    }

    fn stream(&self, name: &str) -> (Manifest, Vec<u8>) {
        let payload = Payload::open(&self.folder.path().join(name), root_hash(name)).unwrap();
        (payload.manifest, payload.into_chunks().map(|chunk| chunk.unwrap()).collect::<Vec<_>>().concat())
    }

    fn write(&self, name: &str) -> Result<()> {
        let (manifest, bytes) = self.stream(name);
        self.slots(|slots| slots.write(&manifest, &mut &bytes[..]))
    }

    /// Whatever starts must be whole.
    #[track_caller]
    fn boot(&mut self) -> &'static str {
        let started = boot_disk::start(&self.path());
        self.running = IMAGES.into_iter().find(|name| uki(name) == started.uki).expect("a damaged UKI started");
        boot_disk::assert_holds(&self.path(), self.running);
        self.running
    }

    #[track_caller]
    fn upgrade(&mut self, name: &str) {
        self.write(name).unwrap();
        self.switch(name);
    }

    #[track_caller]
    fn switch(&mut self, name: &str) {
        self.slots(|slots| slots.arm()).unwrap();
        assert_eq!(self.boot(), name);
        self.slots(|slots| slots.commit()).unwrap();
        assert_eq!(self.boot(), name);
    }

    fn other(&self) -> Option<&'static str> {
        let other = self.slots(|slots| slots.other()).unwrap()?;
        Some(IMAGES.into_iter().find(|name| root_hash(name) == other).unwrap())
    }
}

fn uki(name: &str) -> Vec<u8> {
    format!("the UKI of {name}").repeat(1000).into_bytes()
}

#[track_caller]
fn assert_refused(outcome: Result<()>, cause: &str) {
    let error = format!("{:#}", outcome.expect_err(cause));
    assert!(error.contains(cause), "not {cause:?}: {error}");
}

#[test]
fn a_slot_boots_once_unless_it_is_committed() {
    let (mut machine, [old, new, _]) = (Machine::new(), IMAGES);
    let is_on_trial = |machine: &Machine| machine.slots(|slots| slots.is_on_trial()).unwrap();
    assert_refused(machine.slots(|slots| slots.arm()), "is empty");
    machine.write(new).unwrap();
    assert_eq!((machine.boot(), machine.other()), (old, Some(new)));
    assert!(!is_on_trial(&machine));

    machine.slots(|slots| slots.arm()).unwrap();
    assert_eq!(machine.boot(), new);
    assert!(is_on_trial(&machine));
    assert_refused(machine.write(IMAGES[2]), "its way back");
    assert_eq!(machine.boot(), old);

    machine.switch(new);
    assert!(!is_on_trial(&machine));
    machine.slots(|slots| slots.commit()).unwrap();
    assert_eq!((machine.boot(), machine.other()), (new, Some(old)));
    gpt::GptConfig::new().only_valid_headers(true).open(machine.path()).unwrap();
}

#[test]
fn the_slots_take_turns_past_the_tenth() {
    let (mut machine, [first, second, third]) = (Machine::new(), IMAGES);
    machine.upgrade(second);
    machine.switch(first);
    for name in [second, third, first, third, second] {
        machine.upgrade(name);
    }
    machine.slots(|slots| slots.discard()).unwrap();
    assert_eq!((machine.boot(), machine.other()), (second, None));
}

#[test]
fn a_stream_that_is_not_the_announced_image_leaves_nothing_to_boot() {
    let (mut machine, [old, new, _]) = (Machine::new(), IMAGES);
    let (manifest, bytes) = machine.stream(new);
    let write = |manifest: Manifest, mut bytes: &[u8]| machine.slots(|slots| slots.write(&manifest, &mut bytes));
    for at in [0, bytes.len() - 1] {
        let mut changed = bytes.clone();
        changed[at] ^= 1;
        assert_refused(write(manifest, &changed), "not the one that was announced");
    }
    assert_refused(write(manifest, &bytes[..bytes.len() - 1]), "did not arrive in full");
    for lengths in [[(3 << 20) + 1, 0, 0], [0, (1 << 20) + 1, 0], [0, 0, u64::MAX]] {
        assert_refused(write(Manifest { lengths, ..manifest }, &bytes), "larger than a slot");
    }
    assert_refused(machine.write(old), "runs already");
    assert_eq!((machine.boot(), machine.other()), (old, None));
}

#[test]
fn a_power_cut_at_any_write_leaves_a_slot_that_boots() {
    let (mut machine, [old, running, new]) = (Machine::new(), IMAGES);
    machine.upgrade(running);
    let (before, (manifest, bytes)) = (fs::read(machine.path()).unwrap(), machine.stream(new));
    for writes in 0_usize.. {
        fs::write(machine.path(), &before).unwrap();
        let disk = Failing { file: machine.file(), writes_left: Cell::new(writes) };
        let slots = Slots::open(&disk, root_hash(running)).unwrap();
        if slots.write(&manifest, &mut &bytes[..]).is_ok() {
            assert!(writes > 10, "there were only {writes} writes");
            break;
        }
        assert_eq!(machine.boot(), running, "after {writes} writes");
        // What the other slot claims to hold can be rolled back to.
        if let Some(other) = machine.other() {
            assert!([old, new].contains(&other));
            machine.slots(|slots| slots.arm()).unwrap();
            assert_eq!([machine.boot(), machine.boot()], [other, running], "after {writes} writes");
        }
        machine.upgrade(new);
    }
}
