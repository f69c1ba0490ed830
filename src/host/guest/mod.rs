//! The kernel's interfaces for SEV-SNP and TDX guests.

mod rtmr;
mod tsm;

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::Path;

use cairn_model::Processor;
pub(super) use rtmr::Rtmr;
pub use tsm::Report;
pub(super) use tsm::Tsm;

/// The kernel registers this device in every SEV-SNP guest, whether or not its driver loads.
const SNP_DEVICE: &str = "/sys/devices/platform/sev-guest";
const CPU_INFO: &str = "/proc/cpuinfo";
const TDX_FLAG: &str = "tdx_guest";
/// For the largest of these files, the CCEL, which firmware pads to its reserved area.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Files whose reads and writes are calls to a driver.
pub trait KernelFiles: Send + Sync {
    fn exists(&self, path: &Path) -> io::Result<bool>;
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    fn write(&self, path: &Path, content: &[u8]) -> io::Result<()>;
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
}

pub struct RunningKernel;

/// The host cannot hide either sign from the kernel.
pub(super) fn processor(files: &dyn KernelFiles) -> io::Result<Option<Processor>> {
    if files.exists(SNP_DEVICE.as_ref())? {
        return Ok(Some(Processor::SevSnp));
    }
    let cpus = files.read(CPU_INFO.as_ref())?;
    let is_tdx = cpus.split(u8::is_ascii_whitespace).any(|word| word == TDX_FLAG.as_bytes());
    Ok(is_tdx.then_some(Processor::Tdx))
}

impl KernelFiles for RunningKernel {
    fn exists(&self, path: &Path) -> io::Result<bool> {
        path.try_exists()
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut content)?;
        Ok(content)
    }

    fn write(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        OpenOptions::new().write(true).open(path)?.write_all(content)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path)
    }
}
