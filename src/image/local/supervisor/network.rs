//! The bridge in the supervisor's namespace, with DHCP, and a way out only if the cluster is online.

use std::fs;

use anyhow::{Context, Result};
use cairn_os::namespace::HostNetwork;
use cairn_os::{files, program};
use tokio::runtime::Handle;

use super::process::Process;
use crate::local::node::GATEWAY;
use crate::local::{Cluster, Node};
use crate::tools::Tools;

const BRIDGE: &str = "underlay";
/// Fixed, or it would follow the taps and leave guests with a stale ARP entry.
const BRIDGE_MAC: &str = "52:54:00:ca:12:01";
const DNSMASQ: &str = include_str!("../../../../qemu/dnsmasq.conf");

const UPLINK: &str = "uplink";
/// slirp4netns's network. It contains the bridge's, so with proxy ARP the guests need no address translation.
const UPLINK_NETWORK: &str = "192.168.76.0/23";
const UPLINK_DNS: &str = "192.168.76.3";

/// Makes the bridge, and returns the programs that serve it.
pub async fn start(tools: &Tools, cluster: &Cluster, host: &HostNetwork) -> Result<Vec<Process>> {
    let bridge = [
        "link set lo up".into(),
        format!("link add {BRIDGE} address {BRIDGE_MAC} up type bridge"),
        format!("address add {GATEWAY}/24 dev {BRIDGE}"),
    ];
    ip(tools, &bridge).context("cannot make the cluster's bridge")?;
    let mut services = vec![dnsmasq(tools, cluster).await?];
    if cluster.plan.online {
        services.push(uplink(tools, cluster, host).await.context("cannot put the cluster online")?);
    }
    Ok(services)
}

/// Gives a node its port on the bridge.
pub fn plug_in(tools: &Tools, tap: &str) -> Result<()> {
    ip(tools, &[format!("tuntap add {tap} mode tap"), format!("link set {tap} master {BRIDGE} up")])
        .context("cannot make a tap device, which needs access to /dev/net/tun; see `cairn doctor`")
}

async fn dnsmasq(tools: &Tools, cluster: &Cluster) -> Result<Process> {
    let mut config = format!("{DNSMASQ}\ninterface={BRIDGE}\ndhcp-range={GATEWAY},static,255.255.255.0,1h\n");
    // With a lease for every possible node, one can be added without a restart.
    config.extend(
        Node::all_possible().map(|node| format!("dhcp-host={},{},{}\n", node.mac(), node.address(), node.name())),
    );
    if cluster.plan.online {
        config.push_str(&format!("server={UPLINK_DNS}\n"));
    }
    let folder = cluster.folder();
    files::write(&folder.join("dnsmasq.conf"), config, files::PUBLIC)?;
    let mut command = tools.command("dnsmasq", &[&folder]);
    // This also keeps it from changing its user, after which it would no longer die with its parent.
    command.current_dir(&folder).args(["--no-daemon", "--conf-file=dnsmasq.conf"]);
    let log = folder.join("dnsmasq.log");
    let started = || fs::read_to_string(&log).is_ok_and(|said| said.contains("started, version"));
    Process::spawn(command, &log, None)?.until("dnsmasq", started).await
}

async fn uplink(tools: &Tools, cluster: &Cluster, host: &HostNetwork) -> Result<Process> {
    // The metadata service of a host in a cloud holds that host's credentials.
    ip(tools, &["route add unreachable 169.254.0.0/16".into()])?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;

    let mut command = tools.command("slirp4netns", &[]);
    command.args(["--configure", "--disable-host-loopback", "--cidr", UPLINK_NETWORK, "--netns-type=path"]);
    command.args([&format!("/proc/{}/ns/net", std::process::id()), UPLINK]);
    let log = cluster.folder().join("slirp4netns.log");
    let runtime = Handle::current();
    let slirp = host.run(move || {
        let _entered = runtime.enter();
        Process::spawn(command, &log, None)
    })??;
    let settings = std::path::Path::new("/proc/sys/net/ipv4/conf").join(UPLINK);
    let slirp = slirp.until("slirp4netns", || settings.exists()).await?;
    fs::write(settings.join("proxy_arp"), "1")?;
    Ok(slirp)
}

fn ip(tools: &Tools, commands: &[String]) -> Result<()> {
    commands.iter().try_for_each(|words| program::output(tools.command("ip", &[]).args(words.split(' '))).map(drop))
}
