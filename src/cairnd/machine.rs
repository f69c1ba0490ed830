//! The work that needs a kernel of the node's own: the state disk, containerd, kubeadm and the kubelet.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::SystemTime;

use anyhow::{Context, Result};
use cairn_api::{LogLine, ServiceReport};
use cairn_host::clock::{self, Sample};
use cairn_host::cpu;
use cairn_host::partitions::BootDisk;
use cairn_host::state_disk::room::{self, Pods};
use cairn_host::state_disk::{self, Volume};
use cairn_host::tpm::Measured;
use cairn_host::volume_file::{self, Space};
use cairn_kube::images::{self, Ctr};
use cairn_kube::kubeadm::{Setup, Stage};
use cairn_kube::launch::Launch;
use cairn_kube::{Paths, client, containerd, emulation, kubelet, stopping};
use cairn_model::{NodeName, Secret};
use cairn_os::files::{self, children};
use cairn_os::tasks::blocking;
use cairn_trust::{Exit, Mark};
use tokio::io::{AsyncRead, empty};
use tokio::net::{TcpStream, UnixStream};

use crate::logs::{LogSource, Logs, kernel, pod_logs};
use crate::supervisor::{Conditions, Supervisor};
use crate::{console, systemd};

const CONTAINERD_STARTED: &str = "/run/cairn/containerd.started";
/// Importing them again would need room, which a restarted agent may not have.
const OWN_IMAGES_IMPORTED: &str = "/run/cairn/images.imported";
const DISK_WAS_FULL: &str = "/run/cairn/disk.full";
const CONTAINERD_STORE: &str = "/var/lib/containerd";
/// containerd records an image before its files are durable. After a power cut it would keep them, empty, for ever.
const IMAGES_SYNCED: &str = "/var/lib/containerd/cairn-images-synced";
const RUNTIME_CPU_WEIGHT: u16 = 100;
/// Over the settings that all kubelets share. The system's resolv.conf may name a stub on loopback, and search domains.
const SYSTEMD_KUBELET_FLAGS: [&str; 2] = ["--cgroup-driver=systemd", "--resolv-conf=/run/cairn/resolv.conf"];
/// How many agents this boot has had.
const AGENT_STARTS: &str = "/run/cairnd.starts";

pub type Archive = Pin<Box<dyn AsyncRead + Send>>;

/// Every method can be repeated. Those that mount or run anything take the proof that the identity is measured.
#[tonic::async_trait]
pub trait Machine: Send + Sync {
    async fn state_disk(&self) -> Result<PathBuf>;
    async fn boot_disk(&self) -> Result<BootDisk>;
    async fn mount_state(&self, measured: &Measured, key: &Secret, volume: Volume) -> Result<()>;
    /// Sets room aside on the state disk, for a boot that finds it full.
    async fn keep_reserve(&self) -> Result<()>;
    async fn state_space(&self) -> Result<Space>;
    /// Mounts the file system in `file`. Makes `place` if need be.
    async fn mount_volume(&self, measured: &Measured, file: &Path, place: &Path) -> Result<()>;
    /// Removes `place` too.
    async fn unmount_volume(&self, place: &Path) -> Result<()>;
    async fn set_clock(&self, time: SystemTime) -> Result<()>;
    /// Returns the value that it had.
    async fn replace_sysctl(&self, measured: &Measured, name: &str, value: &str) -> Result<String>;
    /// Comes before a service's first start. With `restart`, one that runs starts again.
    async fn configure(&self, measured: &Measured, launch: &Launch, restart: bool) -> Result<()>;
    /// Has the clock gain this much by and by.
    async fn slew_clock(&self, seconds: f64) -> Result<()>;
    async fn hypervisor_time(&self) -> Result<Option<Sample>>;
    async fn start_runtime(&self, measured: &Measured, name: &NodeName) -> Result<()>;
    async fn kubeadm(&self, measured: &Measured, setup: &Setup<'_>, stage: Stage) -> Result<()>;
    /// Has the kubelet stop it, until kubeadm writes its static pod again. It does not wait.
    async fn stop_api_server(&self, paths: &Paths) -> Result<()>;
    async fn start_kubelet(&self, measured: &Measured, setup: &Setup<'_>) -> Result<()>;
    /// Does nothing unless it was started.
    async fn restart_kubelet(&self) -> Result<()>;
    /// Returns its images, once they are pinned and durable.
    async fn import_image(&self, archive: Archive) -> Result<Vec<images::Image>>;
    /// Deletes such an image, if there is one of this name. Returns the names of all that there were.
    async fn unload_image(&self, name: &str) -> Result<Vec<String>>;
    /// The kernel, the system's pods, and each service whose log the agent does not hold.
    async fn log_sources(&self) -> Result<Vec<LogSource>>;
    /// The end of one of those logs.
    async fn read_log(&self, name: &str) -> Result<Vec<LogLine>>;
    async fn services(&self) -> Result<Vec<ServiceReport>>;
    /// Whether containerd or the kubelet takes connections.
    async fn is_up(&self, program: &str) -> bool;
}

/// What PID 1 is. Only the image says so, never the node's configuration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Init {
    Own,
    /// It runs the services, keeps the time, and owns the network and the cgroups, and `/var` is the system's.
    Systemd,
}

pub struct Linux {
    init: Init,
    supervisor: Supervisor,
    environment: &'static [(&'static str, &'static str)],
    earlier_agents: u32,
}

impl Linux {
    pub fn new(logs: Logs, init: Init) -> Self {
        let is_emulated = cpu::is_emulated();
        let environment = if is_emulated { emulation::GO_ENVIRONMENT } else { &[] };
        let timer_slack = is_emulated.then_some(emulation::TIMER_SLACK);
        let weight = if is_emulated { emulation::RUNTIME_CPU_WEIGHT } else { RUNTIME_CPU_WEIGHT };
        let cpu_weight = (init == Init::Own).then_some(weight);
        let supervisor = Supervisor::new(logs, Conditions { environment, timer_slack, cpu_weight });
        Self { init, supervisor, environment, earlier_agents: count_start() }
    }

    /// Stops the kubelet, and then the pods. Says whether there were any.
    pub async fn stop_pods(&self) -> bool {
        match self.init {
            Init::Own => self.supervisor.stop_one("kubelet").await,
            Init::Systemd => systemd::stop("kubelet").await.unwrap_or_else(|error| tracing::warn!("{error:#}")),
        }
        stop_pods_without_kubelet().await
    }

    /// Stops containerd, and leaves the other containers and the machine to PID 1.
    pub async fn stop(&self, exit: Exit) -> Result<()> {
        match self.init {
            Init::Own => self.supervisor.stop().await,
            Init::Systemd => systemd::stop_machine(exit).await?,
        }
        Ok(())
    }

    fn state_place(&self) -> &'static Path {
        Path::new(if self.init == Init::Own { state_disk::MOUNT_POINT } else { state_disk::ASIDE })
    }

    /// A unit says by itself when it is up.
    async fn start(&self, program: &'static str, arguments: Vec<OsString>) -> Result<()> {
        match self.init {
            Init::Own => self.supervisor.start(program, arguments, || self.is_up(program)).await,
            Init::Systemd => systemd::start(program, &arguments, self.environment).await,
        }
    }

    async fn restart(&self, program: &str) -> Result<()> {
        match self.init {
            Init::Own => self.supervisor.restart(program),
            Init::Systemd => systemd::restart(program).await?,
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Machine for Linux {
    async fn state_disk(&self) -> Result<PathBuf> {
        blocking(state_disk::find).await
    }

    async fn boot_disk(&self) -> Result<BootDisk> {
        anyhow::ensure!(self.init == Init::Own, "it runs under systemd, where upgrades belong to your own image");
        blocking(BootDisk::find).await?.context("no disk has the running image")
    }

    async fn mount_state(&self, measured: &Measured, key: &Secret, volume: Volume) -> Result<()> {
        let (measured, key) = (measured.clone(), key.clone());
        let mount = if self.init == Init::Own { state_disk::mount } else { state_disk::mount_within_var };
        blocking(move || mount(&measured, &state_disk::find()?, &key, volume)).await?;
        let place = self.state_place();
        let pods = if Path::new(CONTAINERD_STARTED).try_exists()? { Pods::MayRun } else { Pods::NotStarted };
        if blocking(move || room::make_room(place, pods)).await? {
            console::warn("the state disk was full; `cairn logs` shows what was deleted");
            files::write(Path::new(DISK_WAS_FULL), "", files::PUBLIC)?;
        }
        Ok(())
    }

    async fn keep_reserve(&self) -> Result<()> {
        let place = self.state_place();
        blocking(move || room::keep_reserve(place)).await.context("cannot set room aside on the state disk")
    }

    async fn state_space(&self) -> Result<Space> {
        // It is on the state disk under either init.
        blocking(|| volume_file::space(Path::new("/var/lib/cairn"))).await
    }

    async fn mount_volume(&self, measured: &Measured, file: &Path, place: &Path) -> Result<()> {
        let (measured, file, place) = (measured.clone(), file.to_owned(), place.to_owned());
        blocking(move || volume_file::mount(&measured, &file, &place)).await
    }

    async fn unmount_volume(&self, place: &Path) -> Result<()> {
        let place = place.to_owned();
        blocking(move || volume_file::unmount(&place)).await
    }

    async fn set_clock(&self, time: SystemTime) -> Result<()> {
        let time = time.duration_since(SystemTime::UNIX_EPOCH)?.into();
        nix::time::ClockId::CLOCK_REALTIME.set_time(time).context("cannot set the clock")
    }

    async fn replace_sysctl(&self, _: &Measured, name: &str, value: &str) -> Result<String> {
        let path = Path::new("/proc/sys").join(name.replace('.', "/"));
        let earlier = fs::read_to_string(&path).context("this kernel does not have it")?;
        fs::write(&path, value).context("the kernel refuses the value")?;
        Ok(earlier)
    }

    async fn configure(&self, _: &Measured, launch: &Launch, restart: bool) -> Result<()> {
        match self.init {
            Init::Own => self.supervisor.configure(launch),
            Init::Systemd => systemd::configure(launch)?,
        }
        if restart { self.restart(launch.program).await } else { Ok(()) }
    }

    async fn slew_clock(&self, seconds: f64) -> Result<()> {
        clock::slew(seconds)
    }

    async fn hypervisor_time(&self) -> Result<Option<Sample>> {
        blocking(|| clock::of_hypervisor(Path::new("/"))).await
    }

    async fn start_runtime(&self, _: &Measured, name: &NodeName) -> Result<()> {
        nix::unistd::sethostname(name.as_str()).context("cannot set the host name")?;
        let is_usable = Path::new(IMAGES_SYNCED).try_exists()?;
        // No pod has run yet, and neither has containerd in this boot.
        if !is_usable && !Path::new(CONTAINERD_STARTED).try_exists()? {
            for path in children(Path::new(CONTAINERD_STORE)) {
                let removed = if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
                removed.with_context(|| format!("cannot delete {}", path.display()))?;
            }
        }
        files::write(Path::new(CONTAINERD_STARTED), "", files::PUBLIC)?;
        self.start("containerd", Vec::new()).await?;
        if !Path::new(OWN_IMAGES_IMPORTED).try_exists()? {
            images::import_own(&self.supervisor, self.state_space().await?.available).await?;
            sync().await?;
            files::write(Path::new(OWN_IMAGES_IMPORTED), "", files::PUBLIC)?;
        }
        if is_usable { Ok(()) } else { files::write(Path::new(IMAGES_SYNCED), "", files::PUBLIC) }
    }

    async fn kubeadm(&self, _: &Measured, setup: &Setup<'_>, stage: Stage) -> Result<()> {
        self.supervisor.run("kubeadm", &setup.prepare(stage)?, empty()).await.map(drop)
    }

    async fn stop_api_server(&self, paths: &Paths) -> Result<()> {
        files::remove(&paths.manifests().join("kube-apiserver.yaml"))
    }

    async fn start_kubelet(&self, _: &Measured, setup: &Setup<'_>) -> Result<()> {
        // The kubelet watches this folder only if it is there at its start.
        fs::create_dir_all(setup.paths.manifests())?;
        let mut arguments = kubelet::arguments(setup.paths, setup.record, &setup.membership().taints, setup.emulated);
        if self.init == Init::Systemd {
            arguments.extend(SYSTEMD_KUBELET_FLAGS.map(Into::into));
        }
        if Path::new(DISK_WAS_FULL).try_exists()? {
            arguments.retain(|argument| !emulation::CONTROL_PLANE_KUBELET_FLAGS.iter().any(|flag| argument == flag));
        }
        self.start("kubelet", arguments).await
    }

    async fn restart_kubelet(&self) -> Result<()> {
        self.restart("kubelet").await
    }

    async fn import_image(&self, archive: Archive) -> Result<Vec<images::Image>> {
        let loaded = images::load(&self.supervisor, archive).await;
        // Also after a failure, since containerd keeps the layers that it did unpack.
        sync().await.and(loaded)
    }

    async fn unload_image(&self, name: &str) -> Result<Vec<String>> {
        images::unload(&self.supervisor, name).await
    }

    async fn log_sources(&self) -> Result<Vec<LogSource>> {
        let mut sources = blocking(|| Ok(pod_logs::sources(Path::new("/")))).await?;
        let units = systemd::PROGRAMS.into_iter().filter(|_| self.init == Init::Systemd);
        sources.extend(units.chain([kernel::NAME]).map(|name| LogSource { name: name.into(), is_pod: false }));
        Ok(sources)
    }

    async fn read_log(&self, name: &str) -> Result<Vec<LogLine>> {
        if self.init == Init::Systemd && systemd::PROGRAMS.contains(&name) {
            return systemd::log(name).await;
        }
        let name = name.to_owned();
        blocking(move || if name == kernel::NAME { kernel::read() } else { pod_logs::read(Path::new("/"), &name) })
            .await
    }

    async fn services(&self) -> Result<Vec<ServiceReport>> {
        let restarts = self.earlier_agents;
        let mut services = vec![ServiceReport { name: "agent".into(), running: true, restarts, ..Default::default() }];
        services.extend(self.supervisor.services());
        if self.init == Init::Systemd {
            for program in systemd::PROGRAMS {
                services.push(systemd::report(program).await?);
            }
        }
        Ok(services)
    }

    async fn is_up(&self, program: &str) -> bool {
        match program {
            "containerd" => UnixStream::connect(containerd::SOCKET).await.is_ok(),
            _ => TcpStream::connect((Ipv4Addr::LOCALHOST, kubelet::HEALTH_PORT)).await.is_ok(),
        }
    }
}

impl Ctr for Supervisor {
    async fn ctr(&self, arguments: &[&str], input: impl AsyncRead + Unpin + Send) -> Result<String> {
        self.run("ctr", arguments, input).await
    }
}

/// Says whether there were any. A failure must not keep the machine on.
pub async fn stop_pods_without_kubelet() -> bool {
    let socket = Path::new(containerd::SOCKET);
    // The hooks of a superseded copy's pods, and their status, would act on the other copy's.
    if !socket.exists() || Path::new("/run/cairn").join(Mark::SUPERSEDED.file()).exists() {
        return false;
    }
    let kubernetes = client::as_kubelet(&Paths::under(Path::new("/"))).await.ok();
    let stopped = stopping::stop_pods(socket, kubernetes.as_ref(), stopping::LIMITS).await;
    stopped.inspect_err(|error| tracing::warn!("cannot stop the pods in order: {error:#}")).is_ok_and(|pods| pods > 0)
}

/// Returns the number of earlier starts. An agent that cannot count still runs.
fn count_start() -> u32 {
    let earlier: u32 = fs::read_to_string(AGENT_STARTS).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    let _ = fs::write(AGENT_STARTS, earlier.saturating_add(1).to_string());
    earlier
}

async fn sync() -> Result<()> {
    blocking(|| Ok(nix::unistd::syncfs(File::open(CONTAINERD_STORE)?)?)).await
}
