//! The kernel's interfaces for SEV-SNP and TDX guests.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cairn_model::text::quoted;
use cairn_model::{AgentEvent, Digest, Processor, Secret};
use cairn_os::backoff::Backoff;
use ring::digest::{SHA384, digest};

use crate::agent_log::{AgentLog, Register};

/// The kernel registers this device in every SEV-SNP guest, whether or not its driver loads.
const SNP_DEVICE: &str = "/sys/devices/platform/sev-guest";
const CPU_INFO: &str = "/proc/cpuinfo";
const TDX_FLAG: &str = "tdx_guest";
/// For the largest of these files, the CCEL, which firmware pads to its reserved area.
const MAX_FILE_BYTES: u64 = 4 << 20;

const REGISTER: &str = "/sys/devices/virtual/misc/tdx_guest/measurements/rtmr3:sha384";
const CCEL: &str = "/sys/firmware/acpi/tables/data/CCEL";
const LOG_FILE: &str = "agent-events-rtmr";
/// The last event may end in bytes that look like the padding.
const KEPT_PADDING: usize = 4096;
const MAX_CCEL_BYTES: usize = 256 * 1024;

const REPORTS: &str = "/sys/kernel/config/tsm/report";
/// The kernel shows this attribute only under an SVSM.
const SERVICE_PROVIDER: &str = "service_provider";
const VTPM_SERVICE: &str = "c476f1eb-0123-45a5-9641-b4e7dde5bfe3";
/// AMD's advice to hosts. A kernel that is throttled for a minute discards its key for reports until the next boot.
const SNP_INTERVAL: Duration = Duration::from_secs(2);
const SNP_BURST: u32 = 12;
/// After the host was busy, or someone else wrote to the entry. Together they fit in one exchange.
const RETRIES: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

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

/// RTMR 3, which takes the agent's events in a TDX guest.
pub(super) struct Rtmr {
    files: Arc<dyn KernelFiles>,
    log: AgentLog,
    pub ccel: Vec<u8>,
}

impl Rtmr {
    /// Resumes the log in `run_dir`, finishing an extend that a crash interrupted.
    pub fn open(files: Arc<dyn KernelFiles>, run_dir: &Path) -> Result<Self> {
        // Otherwise whoever took the node over could later extend it, and pass for unprovisioned.
        ensure!(
            files.exists(REGISTER.as_ref())?,
            "this is a TDX guest, and its kernel cannot extend RTMR 3; boot an image with the kernel for TDX"
        );
        let mut ccel = files.read(CCEL.as_ref()).context("cannot read the firmware's log, the CCEL")?;
        let padding = ccel.iter().rev().take_while(|byte| Some(*byte) == ccel.last()).count();
        ccel.truncate(ccel.len() - padding.saturating_sub(KEPT_PADDING));
        ensure!(ccel.len() <= MAX_CCEL_BYTES, "the CCEL is over the limit of {MAX_CCEL_BYTES} bytes");
        let rtmr = Self { files, log: AgentLog::load(&run_dir.join(LOG_FILE))?, ccel };
        rtmr.log.settle(&mut &*rtmr.files)?;
        Ok(rtmr)
    }

    pub fn measure(&self, event: AgentEvent) -> Result<()> {
        self.log.measure(&mut &*self.files, event)
    }

    pub fn events(&self) -> Vec<AgentEvent> {
        self.log.events()
    }
}

impl Register for &dyn KernelFiles {
    fn difference(&mut self, events: &[AgentEvent]) -> Result<Option<String>> {
        let held = hex::encode(self.read(REGISTER.as_ref()).context("cannot read RTMR 3")?);
        let replayed = hex::encode(AgentEvent::replay_with(&SHA384, events));
        Ok((held != replayed).then(|| format!("RTMR 3 is {held}, and the log gives {replayed}")))
    }

    fn extend(&mut self, event: &AgentEvent) -> Result<()> {
        self.write(REGISTER.as_ref(), digest(&SHA384, &event.encode()).as_ref()).context("cannot extend RTMR 3")
    }
}

/// Reports from configfs-tsm: a SEV-SNP report, an SVSM's report of its TPM, or a TDX quote.
pub(super) struct Tsm {
    files: Arc<dyn KernelFiles>,
    processor: Processor,
    pub has_svsm: bool,
    /// When the requests so far would have ended, had each waited for the interval.
    paced_until: Instant,
}

#[derive(Default)]
pub struct Report {
    pub bytes: Vec<u8>,
    /// From the host, for a SEV-SNP report. It may be empty.
    pub certificate_table: Vec<u8>,
    /// From an SVSM: the public area of its TPM's endorsement key.
    pub manifest: Vec<u8>,
}

impl Tsm {
    pub fn open(files: Arc<dyn KernelFiles>, processor: Processor) -> Result<Self> {
        let driver = if processor == Processor::SevSnp { "sev_guest" } else { "tdx_guest" };
        let probed = with_entry(&*files, |entry| {
            let provider = read_text(&*files, &entry.join("provider"))?;
            if provider != driver {
                return Err(io::Error::other(format!("its provider is {}", quoted(&provider))));
            }
            files.exists(&entry.join(SERVICE_PROVIDER))
        });
        let has_svsm = probed.with_context(|| {
            format!("this is a confidential guest, and {REPORTS} does not work; it needs configfs and {driver}")
        })?;
        Ok(Self { files, processor, has_svsm, paced_until: Instant::now() })
    }

    pub fn report(&mut self, data: &[u8; 64]) -> Result<Report> {
        let mut report = self.request(data, false)?;
        // An SVSM passes no certificates on, so they come from the plain report.
        if self.has_svsm {
            report = Report { certificate_table: report.certificate_table, ..self.request(data, true)? };
        }
        Ok(report)
    }

    fn request(&mut self, data: &[u8; 64], of_vtpm: bool) -> Result<Report> {
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let mut pauses = (0..RETRIES).map(|_| backoff.next_pause());
        loop {
            self.keep_pace();
            let error = match with_entry(&*self.files, |entry| self.request_in(entry, data, of_vtpm)) {
                Ok(report) => return Ok(report),
                Err(error) => error,
            };
            let is_passing = matches!(
                error.kind(),
                ErrorKind::WouldBlock | ErrorKind::ResourceBusy | ErrorKind::TimedOut | ErrorKind::Interrupted
            );
            match pauses.next().filter(|_| is_passing) {
                Some(pause) => sleep(pause),
                None if self.processor == Processor::Tdx => {
                    bail!("cannot get a TDX quote: {error}; check the host's quote generation service")
                }
                None => bail!("cannot get a SEV-SNP report: {error}; if the host is not throttling them, reboot"),
            }
        }
    }

    fn request_in(&self, entry: &Path, data: &[u8; 64], of_vtpm: bool) -> io::Result<Report> {
        let (is_snp, mut writes) = (self.processor == Processor::SevSnp, 0);
        let read = |name| self.files.read(&entry.join(name));
        let text = |name| read_text(&*self.files, &entry.join(name));
        let mut write = |name, content: &[u8]| {
            writes += 1;
            self.files.write(&entry.join(name), content)
        };
        if of_vtpm {
            write(SERVICE_PROVIDER, b"svsm")?;
            write("service_guid", VTPM_SERVICE.as_bytes())?;
        } else if is_snp {
            write("privlevel", text("privlevel_floor")?.as_bytes())?;
        }
        write("inblob", data)?;
        let mut report = Report { bytes: read("outblob")?, ..Report::default() };
        if of_vtpm {
            report.manifest = read("manifestblob")?;
        } else if is_snp {
            report.certificate_table = read("auxblob")?;
        }
        if text("generation")? != writes.to_string() {
            return Err(io::Error::new(ErrorKind::ResourceBusy, "another program changed the request"));
        }
        if report.bytes.is_empty() {
            return Err(io::Error::new(ErrorKind::ResourceBusy, "the reply is empty"));
        }
        Ok(report)
    }

    fn keep_pace(&mut self) {
        if self.processor == Processor::SevSnp {
            let now = Instant::now();
            self.paced_until = self.paced_until.max(now) + SNP_INTERVAL;
            sleep((self.paced_until - now).saturating_sub(SNP_INTERVAL * SNP_BURST));
        }
    }
}

/// Gives one request a folder of its own.
fn with_entry<T>(files: &dyn KernelFiles, request: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let entry = Path::new(REPORTS).join(format!("cairn-{:.16}", Digest::of(Secret::random().expose())));
    files.create_dir(&entry)?;
    let outcome = request(&entry);
    if let Err(error) = files.remove_dir(&entry) {
        tracing::warn!("cannot remove {}: {error}", entry.display());
    }
    outcome
}

fn read_text(files: &dyn KernelFiles, path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&files.read(path)?).trim().to_owned())
}
