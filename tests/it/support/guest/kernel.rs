//! A guest kernel's configfs-tsm and RTMR, as its ABI documents describe them.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use cairn_host::guest::KernelFiles;
use cairn_model::{Digest384, Processor};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha512};

use super::MAKERS;
use crate::support::ccel::Ccel;
use crate::support::vendor::snp::{REPORT_DATA, VMPL};

const REPORTS: &str = "/sys/kernel/config/tsm/report";
const RTMR3: &str = "/sys/devices/virtual/misc/tdx_guest/measurements/rtmr3:sha384";
const HOST_DATA: usize = 0xc0;

#[derive(Clone, Default)]
pub struct Kernel(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    pub processor: Option<Processor>,
    pub has_driver: bool,
    /// The endorsement key of the SVSM's TPM, if there is an SVSM.
    pub svsm_key: Option<Vec<u8>>,
    pub certificate_table: Vec<u8>,
    pub ccel: Option<Ccel>,
    /// Absent from an old kernel.
    pub rtmr3: Option<Digest384>,
    /// The first byte of what the host puts in each report.
    pub host_data: u8,
    /// Offsets and values, for a report or a quote's body before it is signed.
    pub edits: Vec<(usize, u8)>,
    /// For the next requests, one each.
    pub faults: VecDeque<Fault>,
    pub entries: BTreeMap<PathBuf, Entry>,
}

#[derive(Clone, Copy)]
pub enum Fault {
    Fails(Errno),
    /// Another program writes its own data first.
    Meddled,
    Empty,
}

#[derive(Default)]
pub struct Entry {
    attributes: BTreeMap<String, Vec<u8>>,
    generation: usize,
}

#[derive(Serialize, Deserialize)]
enum Call {
    Exists,
    Read,
    Write(Vec<u8>),
    CreateDir,
    RemoveDir,
}

/// How an agent reaches its kernel: in the test's process, or through a socket.
pub enum Files {
    Here(Kernel),
    Behind(PathBuf),
}

impl Kernel {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn serve(&self, socket: &Path) {
        let (listener, kernel) = (UnixListener::bind(socket).unwrap(), self.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let line = BufReader::new(&stream).lines().next().and_then(Result::ok).unwrap_or_default();
                if let Ok((call, path)) = serde_json::from_str::<(Call, PathBuf)>(&line) {
                    let reply = kernel.state().answer(call, &path).map_err(|errno| errno as i32);
                    (&stream).write_all(&serde_json::to_vec(&reply).unwrap()).ok();
                }
            }
        });
    }
}

impl State {
    fn answer(&mut self, call: Call, path: &Path) -> Result<Vec<u8>, Errno> {
        let is_tdx = self.processor == Some(Processor::Tdx);
        let present = |is_there: bool| if is_there { Ok(Vec::new()) } else { Err(Errno::ENOENT) };
        match (call, path.to_str().unwrap()) {
            (Call::Exists, "/sys/devices/platform/sev-guest") => present(self.processor == Some(Processor::SevSnp)),
            (Call::Read, "/proc/cpuinfo") => {
                Ok(format!("flags\t: fpu {}\n", if is_tdx { "tdx_guest" } else { "" }).into())
            }
            (Call::Read, "/sys/firmware/acpi/tables/data/CCEL") => {
                Ok([self.ccel.as_ref().ok_or(Errno::ENOENT)?.to_bytes(), vec![0xff; 1 << 18]].concat())
            }
            (Call::Exists | Call::Read, RTMR3) => Ok(self.rtmr3.ok_or(Errno::ENOENT)?.0.into()),
            (Call::Write(digest), RTMR3) if digest.len() == 48 => {
                self.rtmr3 = Some(Digest384::of([self.rtmr3.ok_or(Errno::ENOENT)?.0.as_slice(), &digest].concat()));
                Ok(Vec::new())
            }
            (Call::CreateDir, _) if self.has_driver && path.parent() == Some(REPORTS.as_ref()) => {
                present(self.entries.insert(path.into(), Entry::default()).is_none())
            }
            (Call::RemoveDir, _) => present(self.entries.remove(path).is_some()),
            (call, _) => {
                let (folder, name) = (path.parent().unwrap(), path.file_name().unwrap().to_str().unwrap());
                let mut entry = self.entries.remove(folder).ok_or(Errno::ENOENT)?;
                let reply = self.attribute(&mut entry, call, name);
                self.entries.insert(folder.into(), entry);
                reply
            }
        }
    }

    fn attribute(&mut self, entry: &mut Entry, call: Call, name: &str) -> Result<Vec<u8>, Errno> {
        let (is_tdx, has_svsm) = (self.processor == Some(Processor::Tdx), self.svsm_key.is_some());
        let is_hidden = match name {
            "service_provider" | "service_guid" | "manifestblob" => !has_svsm,
            "privlevel" | "privlevel_floor" | "auxblob" => is_tdx,
            _ => false,
        };
        let line = |text: &dyn ToString| Ok(format!("{}\n", text.to_string()).into_bytes());
        match (call, name) {
            _ if is_hidden => Err(Errno::ENOENT),
            (Call::Exists, _) => Ok(Vec::new()),
            (Call::Write(content), _) => {
                entry.generation += 1;
                entry.attributes.insert(name.into(), content);
                Ok(Vec::new())
            }
            (_, "provider") => line(&if is_tdx { "tdx_guest" } else { "sev_guest" }),
            (_, "privlevel_floor") => line(&if has_svsm { 2 } else { 0 }),
            (_, "generation") => line(&entry.generation),
            (_, "auxblob") => Ok(self.certificate_table.clone()),
            (_, "manifestblob") => Ok(self.svsm_key.clone().unwrap()),
            (_, "outblob") => self.report(entry),
            _ => Err(Errno::ENOENT),
        }
    }

    fn report(&mut self, entry: &mut Entry) -> Result<Vec<u8>, Errno> {
        let mut data = entry.attributes.get("inblob").ok_or(Errno::EINVAL)?.clone();
        match self.faults.pop_front() {
            Some(Fault::Fails(errno)) => return Err(errno),
            Some(Fault::Empty) => return Ok(Vec::new()),
            Some(Fault::Meddled) => (data, entry.generation) = (vec![9; 64], entry.generation + 1),
            None => {}
        }
        if let Some(ccel) = self.ccel.as_ref() {
            let [first, second, third, _] = ccel.rtmrs();
            let rtmrs = [first, second, third, self.rtmr3.unwrap().0];
            return Ok(MAKERS.tdx_quote(&rtmrs, &data, self.host_data, &self.edits));
        }
        let text = |name: &str| String::from_utf8_lossy(entry.attributes.get(name).map_or(&[], Vec::as_slice));
        let mut vmpl: u8 = text("privlevel").parse().unwrap_or(0);
        match &self.svsm_key {
            Some(key) if text("service_provider") == "svsm" => {
                assert_eq!(text("service_guid"), "c476f1eb-0123-45a5-9641-b4e7dde5bfe3");
                (data, vmpl) = (Sha512::digest([data.as_slice(), key].concat()).to_vec(), 0);
            }
            Some(_) if vmpl < 2 => return Err(Errno::EINVAL),
            _ => {}
        }
        Ok(MAKERS.amd.report(|report| {
            report[REPORT_DATA..][..64].copy_from_slice(&data);
            (report[VMPL], report[HOST_DATA]) = (vmpl, self.host_data);
            self.edits.iter().for_each(|(at, value)| report[*at] = *value);
        }))
    }
}

impl Files {
    fn call(&self, call: Call, path: &Path) -> io::Result<Vec<u8>> {
        let socket = match self {
            Self::Here(kernel) => return Ok(kernel.state().answer(call, path)?),
            Self::Behind(socket) => socket,
        };
        let mut stream = UnixStream::connect(socket)?;
        writeln!(stream, "{}", serde_json::to_string(&(call, path))?)?;
        let reply: Result<Vec<u8>, i32> = serde_json::from_reader(BufReader::new(stream))?;
        reply.map_err(io::Error::from_raw_os_error)
    }
}

impl KernelFiles for Files {
    fn exists(&self, path: &Path) -> io::Result<bool> {
        match self.call(Call::Exists, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            other => other.map(|_| true),
        }
    }

    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.call(Call::Read, path)
    }

    fn write(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        self.call(Call::Write(content.into()), path).map(drop)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.call(Call::CreateDir, path).map(drop)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.call(Call::RemoveDir, path).map(drop)
    }
}
