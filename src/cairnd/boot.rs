//! From the agent's start to a node that serves evidence.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use cairn_channel as channel;
use cairn_cloud::Metadata;
use cairn_host::hardware::{Devices, Hardware};
use cairn_host::net::firewall::Firewall;
use cairn_model::{Secret, SigningKey, ports};
use cairn_os::tasks::blocking;
use cairn_trust::{Attester, Boot, Booted, Exit, Grpc, Saved, Shutdown, Status};
use futures::FutureExt;
use tokio::sync::watch;

use crate::audit::Audit;
use crate::clock::Clock;
use crate::configuring::Configuring;
use crate::controller::Runner;
use crate::diagnosis::Diagnosis;
use crate::endorsements::{self, Endorser};
use crate::environment::{Environment, Image, Network, UnderlayState};
use crate::life::Life;
use crate::logs::Logs;
use crate::machine::Machine;
use crate::site::Site;
use crate::systemd::notify;
use crate::upgrade::Upgrader;
use crate::{console, name_servers, rpc};

/// For the reply to the call that unlocks or ends the node. The caller copes if it is lost.
const LAST_REPLY: Duration = Duration::from_millis(250);

/// Runs the agent until the machine is to stop. After an error it can be run again in the same boot.
pub async fn run(environment: Environment, machine: Arc<dyn Machine>, logs: Logs) -> Result<Exit> {
    // It outlives this future, however that ends: pods that stop still need the mesh, the API balancer and KMS.
    let runner: &Runner = Box::leak(Box::new(Runner::new(environment.timing)));
    let (boot, site) = start(environment, machine, runner).boxed().await?;
    let audit = Audit::new(&boot.saved)?;
    // A node that has been unlocked goes round again, with its own keys.
    while !boot.shutdown.is_requested() {
        serve(&boot, &site, &logs, &audit, runner).boxed().await?;
    }
    Ok(boot.shutdown.requested().await)
}

/// Opens the hardware, measures the configuration, and brings up the network.
async fn start(environment: Environment, machine: Arc<dyn Machine>, runner: &Runner) -> Result<(Arc<Boot>, Arc<Site>)> {
    let Environment { root, timing, tcti, firmware_log, kernel, services, .. } = environment.clone();
    let status = Arc::new(Status::new(console::Stdout));
    let image = Arc::new(Image::read(&root)?);
    let saved = Saved::under(&root)?;
    if !name_servers::resolv_conf(&root).is_symlink() {
        name_servers::set(&root, &[])?;
    }
    let cloud = cairn_cloud::recognise(&root)?;
    let folder = saved.folder.path.clone();
    let opening =
        blocking(move || Hardware::open(Devices { tcti: &tcti, firmware_log: &firmware_log, kernel }, cloud, &folder));
    // Before any link is up. A restarted agent leaves the rules of the earlier one.
    let closing = async { if saved.has_bundle()? { Ok(()) } else { Firewall::closed().apply().await } };
    let (hardware, ()) = tokio::try_join!(opening, closing)?;

    let metadata = cloud.map(|cloud| Metadata::new(cloud, services, &root));
    let underlay = UnderlayState::default();
    let configuring = Configuring {
        environment: &environment,
        metadata: metadata.as_ref(),
        this_boot: &saved.folder,
        status: &status,
        hardware: &hardware,
        underlay: &underlay,
    };
    let (config, cloud) = configuring.run(runner).await?;
    if environment.network == Network::System && !config.ntp.is_empty() {
        console::warn("ignoring `ntp` in the configuration, since this image keeps its time itself");
    }

    let attester = Attester::new(hardware.clone(), SigningKey::random(), Secret::random().wireguard_key())
        .with_cmdline(&std::fs::read_to_string(root.join("proc/cmdline")).unwrap_or_default())
        .with_quote_service(metadata.clone().map(endorsements::quote_service));
    let machine_id = watch::Sender::default();
    let endorser = Endorser {
        environment: environment.clone(),
        hardware: hardware.clone(),
        attester: attester.clone(),
        metadata,
        vendors: config.collateral.clone(),
        underlay: underlay.clone(),
        status: status.clone(),
        machine: machine_id.clone(),
    };
    endorser.start(runner);

    let shutdown = Shutdown::default();
    let clock = Clock {
        machine: machine.clone(),
        root: root.clone(),
        this_boot: saved.folder.clone(),
        ntp: config.ntp.clone(),
        reading: Default::default(),
        setting: Default::default(),
    };
    let upgrader = Upgrader {
        machine: machine.clone(),
        image: image.clone(),
        root: root.clone(),
        status: status.clone(),
        shutdown: shutdown.clone(),
        timing,
    };
    let site = Arc::new(Site {
        config: config.clone(),
        cloud: cloud.map(Arc::new),
        clock: clock.into(),
        upgrader: upgrader.into(),
        status: status.clone(),
        environment,
        machine,
        image,
        underlay,
    });
    let boot = Boot {
        machine: machine_id,
        surroundings: site.clone(),
        transport: Arc::new(Grpc(timing)),
        root,
        timing,
        config,
        status,
        saved,
        shutdown,
        hardware,
        attester,
    };
    Ok((boot.into(), site))
}

/// Serves the node under one set of keys, until it is unlocked or the machine is to stop.
async fn serve(boot: &Arc<Boot>, site: &Arc<Site>, logs: &Logs, audit: &Audit, lasting: &Runner) -> Result<()> {
    let booted = Booted::new(boot.clone()).await?;
    let node = booted.node();
    let diagnosis = Arc::new(Diagnosis {
        environment: site.environment.clone(),
        machine: site.machine.clone(),
        image: site.image.clone(),
        logs: logs.clone(),
        status: boot.status.clone(),
        node: node.observer(),
        clock: site.clock.reading.subscribe(),
        controllers: lasting.health(),
        run_folder: boot.saved.folder.path.clone(),
        state_folder: node.stored().folder.path,
    });
    let running = Arc::default();
    let routes = rpc::routes(&node, &running, audit, &diagnosis, boot, site)?;
    let listener = channel::listen((Ipv4Addr::UNSPECIFIED, ports::AGENT).into())?;
    notify::ready();

    let runner = lasting.group();
    if site.environment.network == Network::Own {
        site.clock.clone().start(&runner, site.underlay.clone(), node.stored());
    }
    site.clone().start_search(&runner, node.observer(), node.hints().clone());
    site.upgrader.clone().limit_trial(&runner, node.observer());
    let life = Life { boot, site, audit, diagnosis: &diagnosis, running: &running, runner: &runner, lasting };
    let living = async {
        tokio::select! {
            _ = boot.shutdown.requested() => {}
            lived = life.live(booted).boxed() => lived?,
        }
        tokio::time::sleep(LAST_REPLY).await;
        // No connection that saw an unprovisioned node may outlast the extend that follows an unlock.
        let _paused = node.server().pause_attested(None).await;
        anyhow::Ok(())
    };
    tokio::select! {
        ended = living => ended?,
        () = node.server().serve(listener, routes) => bail!("the server stopped"),
    }
    runner.stop().await;
    Ok(())
}
