//! A local cluster's workspace that cleans up after itself, and commands with time limits.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cairn_image::local::{self, Cairn, Cluster, Options};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::Value;
use tempfile::TempDir;

const CAIRN: &str = env!("CARGO_BIN_EXE_cairn");
/// For anything but forming a cluster, under emulation on a busy host.
pub const STEP_TIME: Duration = Duration::from_secs(300);
const TAIL_LINES: usize = 40;

pub struct Lab {
    pub workspace: PathBuf,
    /// For a test's own files.
    pub scratch: TempDir,
    pub keep: bool,
    /// What [`Self::cairn`] runs.
    pub program: PathBuf,
}

impl Lab {
    pub fn new() -> Self {
        let scratch = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        // A comma would start a QEMU option, and no socket's path could be this long.
        let workspace = scratch.path().canonicalize().unwrap().join(format!("a,b=c {}", "long".repeat(25)));
        Self::at(workspace, scratch)
    }

    pub fn at(workspace: PathBuf, scratch: TempDir) -> Self {
        Self { workspace, scratch, keep: false, program: CAIRN.into() }
    }

    /// Like [`Self::new`], unless `$CAIRN_KEEP_WORKSPACE` names a workspace to use and to leave running.
    pub fn new_or_kept() -> Self {
        let mut lab = Self::new();
        if let Some(workspace) = env::var_os("CAIRN_KEEP_WORKSPACE") {
            (lab.workspace, lab.keep) = (std::path::absolute(workspace).unwrap(), true);
        }
        lab
    }

    /// Makes the workspace and the machine of one node, and leaves it off.
    pub fn prepare_one_node(&self) -> Cluster {
        self.prepare(Options { workers: Some(0), image: Some(image()), ..Options::default() })
    }

    /// Makes the machines that are missing, and leaves them off.
    pub fn prepare(&self, options: Options) -> Cluster {
        let cairn = Cairn(self.program.clone());
        cairn::block_on(local::prepare(&cairn, &self.workspace, &options, &|_| ())).unwrap().0
    }

    pub fn cluster(&self) -> Cluster {
        Cluster::open(&self.workspace).unwrap()
    }

    pub fn cairn(&self, arguments: &[&str]) -> Command {
        command_line(&self.program, &self.workspace, arguments)
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.arg("--kubeconfig").arg(self.workspace.join("kubeconfig"));
        command.arg("--cache-dir").arg(self.scratch.path().join("kubectl")).args(arguments);
        command
    }

    /// A command that runs on the host's files, but on the cluster's bridge. It needs root.
    pub fn on_underlay(&self, program: impl AsRef<Path>) -> Command {
        let supervisor = fs::read_to_string(self.cluster().pid_file()).unwrap();
        let mut command = Command::new("nsenter");
        command.args(["--target", supervisor.trim(), "--net"]).arg(program.as_ref());
        command
    }

    /// The command lines of the processes that work in the workspace or name it.
    pub fn processes(&self) -> Vec<String> {
        let workspace = self.workspace.to_str().unwrap();
        let ours = |process: PathBuf| {
            let line = String::from_utf8_lossy(&fs::read(process.join("cmdline")).ok()?).replace('\0', " ");
            let folder = fs::read_link(process.join("cwd")).ok()?;
            (line.contains(workspace) || folder.starts_with(workspace)).then_some(line)
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| ours(entry.path())).collect()
    }

    pub fn print_consoles(&self) {
        let Ok(cluster) = Cluster::open(&self.workspace) else { return };
        for node in &cluster.plan.nodes {
            let console = read_text(&cluster.console(node));
            let lines: Vec<&str> = console.lines().collect();
            let tail = lines.rchunks(TAIL_LINES).next().unwrap_or_default().join("\n");
            eprintln!("--- the console of {}\n{}", node.name(), cairn_model::text::printable(&tail));
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_consoles();
        }
        if !self.keep {
            let _ = self.cairn(&["local", "down"]).output();
        }
    }
}

pub fn image() -> PathBuf {
    env::var_os("CAIRN_IMAGE").expect("CAIRN_IMAGE names the folder that `make image` wrote").into()
}

pub fn cairn_in(workspace: &Path, arguments: &[&str]) -> Command {
    command_line(Path::new(CAIRN), workspace, arguments)
}

fn command_line(program: &Path, workspace: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.arg("--workspace").arg(workspace).arg("--json").args(arguments);
    command
}

/// Writes a registry's certificate and key, and returns its CA.
pub fn certify_registry(folder: &Path, address: &str) -> String {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "the registry's CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([address.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("tls.crt"), certificate.pem()).unwrap();
    fs::write(folder.join("tls.key"), key.serialize_pem()).unwrap();
    authority.pem()
}

pub fn read_text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Tries until `attempt` succeeds, and fails with its last error after [`STEP_TIME`].
#[track_caller]
pub fn eventually<T>(attempt: impl FnMut() -> Result<T, String>) -> T {
    within(STEP_TIME, attempt)
}

#[track_caller]
pub fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let (deadline, mut pause) = (Instant::now() + limit, Duration::from_millis(10));
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(cause) => assert!(Instant::now() < deadline, "still after {limit:?}: {cause}"),
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_secs(3));
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Running::start(command).finish(STEP_TIME)
}

/// A child that is killed when it is dropped.
pub struct Running {
    pub child: Child,
    description: String,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let description = format!("{command:?}");
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {description}: {error}"));
        Self { child, description, stdout, stderr }
    }

    /// Waits for a line with `text` on either stream, and returns the rest of that line.
    #[track_caller]
    pub fn until_it_says(&mut self, text: &str) -> String {
        eventually(|| {
            let ended = self.child.try_wait().unwrap();
            let said = read_text(self.stdout.path()) + &read_text(self.stderr.path());
            let rest = said.split_once(text).and_then(|(_, rest)| rest.split_once('\n'));
            assert!(rest.is_some() || ended.is_none(), "{} ended without saying {text:?}:\n{said}", self.description);
            rest.map(|(rest, _)| rest.to_owned()).ok_or(format!("{} has not said {text:?}:\n{said}", self.description))
        })
    }

    pub fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.child.id().try_into().unwrap()), signal).unwrap();
    }

    #[track_caller]
    pub fn finish(mut self, limit: Duration) -> Finished {
        let deadline = Instant::now() + limit;
        let status = loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                break status.code();
            }
            let in_time = Instant::now() < deadline;
            assert!(in_time, "{} took over {limit:?}:\n{}", self.description, read_text(self.stderr.path()));
            thread::sleep(Duration::from_millis(50));
        };
        let (stdout, stderr) = (fs::read(self.stdout.path()).unwrap(), read_text(self.stderr.path()));
        Finished { description: self.description.clone(), status, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Finished {
    description: String,
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    pub fn result(&self) -> Result<String, String> {
        match self.status {
            Some(0) => Ok(String::from_utf8_lossy(&self.stdout).into_owned()),
            status => Err(format!("{} ended with {status:?}:\n{}", self.description, self.stderr)),
        }
    }

    #[track_caller]
    pub fn text(&self) -> String {
        match self.result() {
            Ok(text) => text,
            Err(failure) => panic!("{failure}"),
        }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, status: i32, cause: &str) {
        let Self { description, stderr, .. } = self;
        assert_eq!(self.status, Some(status), "{description}:\n{stderr}");
        assert!(stderr.contains(cause), "{description} does not name {cause:?}:\n{stderr}");
    }
}
