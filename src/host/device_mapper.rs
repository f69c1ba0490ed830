//! Device-mapper devices of one target, through the kernel's `dm_ioctl` interface.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;
use zeroize::Zeroize;

const CONTROL: &str = "/dev/mapper/control";
const INTERFACE_VERSION: [u32; 3] = [4, 0, 0];
const IOCTL_TYPE: u8 = 0xfd;
const FLAG_READ_ONLY: u32 = 1;
/// Asks for the table instead of the status.
const FLAG_TABLE: u32 = 1 << 4;
/// Makes the kernel wipe its copies of a request, since a table may hold a key.
const FLAG_SECURE_DATA: u32 = 1 << 15;
/// Where `Request::target` begins: the size of `struct dm_ioctl`.
const HEADER_BYTES: u32 = 312;

#[derive(Clone, Copy)]
enum Operation {
    Create = 3,
    Remove = 4,
    Resume = 6,
    LoadTable = 9,
    TableStatus = 12,
}

/// One line of a table, which covers the whole device.
pub struct Target<'a> {
    /// Such as `verity`.
    pub kind: &'a str,
    /// The size, in sectors of 512 bytes.
    pub sectors: u64,
    pub parameters: &'a str,
    pub read_only: bool,
}

pub struct Mapping {
    /// Held open, so that the status can be read whatever happens to `/dev`.
    control: File,
    name: String,
    minor: u32,
}

impl Mapping {
    pub fn create(name: &str, target: &Target) -> Result<Self> {
        let control = open_control()?;
        let failed = || format!("cannot set up the {} device {name}", target.kind);

        let mut create = Request::new(name)?;
        create.send(&control, Operation::Create).with_context(failed)?;

        let mut load = Request::new(name)?;
        load.target_count = 1;
        load.flags |= if target.read_only { FLAG_READ_ONLY } else { 0 };
        load.target.sectors = target.sectors;
        put_text(&mut load.target.kind, target.kind)?;
        put_text(&mut load.parameters, target.parameters)?;
        load.send(&control, Operation::LoadTable).with_context(failed)?;

        Request::new(name)?.send(&control, Operation::Resume).with_context(failed)?;
        Ok(Self { control, name: name.into(), minor: libc::minor(create.device) })
    }

    /// Removes a device, even a half-made one. It is no error if there is none, but it is if it is in use.
    pub fn remove(name: &str) -> Result<()> {
        match Request::new(name)?.send(&open_control()?, Operation::Remove) {
            Err(Errno::ENXIO) => Ok(()),
            other => other.with_context(|| format!("cannot remove the device {name}")),
        }
    }

    pub fn path(&self) -> PathBuf {
        format!("/dev/dm-{}", self.minor).into()
    }

    /// The target's own status line.
    pub fn status(&self) -> Result<String> {
        self.query(0)
    }

    /// The parameters that the target really uses. Not for a target with a key, since the text is not wiped.
    pub fn table(&self) -> Result<String> {
        self.query(FLAG_TABLE)
    }

    fn query(&self, flags: u32) -> Result<String> {
        let mut request = Request::new(&self.name)?;
        request.flags |= flags;
        request.send(&self.control, Operation::TableStatus).with_context(|| format!("cannot query {}", self.name))?;
        Ok(request.parameters.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte)).collect())
    }
}

fn open_control() -> Result<File> {
    File::open(CONTROL).with_context(|| format!("cannot open {CONTROL}"))
}

/// `struct dm_ioctl`, followed by room for one target.
#[repr(C)]
struct Request {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_number: u32,
    padding: u32,
    device: u64,
    name: [u8; 128],
    uuid_and_padding: [u8; 136],
    target: TargetSpec,
    parameters: [u8; 1024],
}

const _: () = assert!(std::mem::offset_of!(Request, target) == HEADER_BYTES as usize);

/// `struct dm_target_spec`.
#[repr(C)]
#[derive(Default)]
struct TargetSpec {
    first_sector: u64,
    sectors: u64,
    status: i32,
    next: u32,
    kind: [u8; 16],
}

impl Request {
    fn new(name: &str) -> Result<Self> {
        let mut request = Self {
            version: INTERFACE_VERSION,
            data_size: size_of::<Self>() as u32,
            data_start: HEADER_BYTES,
            target_count: 0,
            open_count: 0,
            flags: FLAG_SECURE_DATA,
            event_number: 0,
            padding: 0,
            device: 0,
            name: [0; _],
            uuid_and_padding: [0; _],
            target: TargetSpec::default(),
            parameters: [0; _],
        };
        put_text(&mut request.name, name)?;
        Ok(request)
    }

    #[allow(unsafe_code)]
    fn send(&mut self, control: &File, operation: Operation) -> nix::Result<()> {
        let code = nix::request_code_readwrite!(IOCTL_TYPE, operation as u8, HEADER_BYTES);
        // SAFETY: the kernel reads and writes at most `data_size` bytes, which is never more than the size of
        // `self`. We borrow it exclusively, and any bytes are valid for its fields.
        let result = unsafe { libc::ioctl(control.as_raw_fd(), code, std::ptr::from_mut(self)) };
        Errno::result(result).map(drop)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.parameters.zeroize();
    }
}

/// Copies text into a zeroed field, leaving a final NUL.
fn put_text(field: &mut [u8], text: &str) -> Result<()> {
    ensure!(text.len() < field.len(), "a device-mapper field holds fewer than {} bytes", field.len());
    field.iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
    Ok(())
}
