//! The owner's name servers for the system's own programs, containerd among them.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use cairn_os::files;

use super::units;

const DROP_IN: &str = "/run/systemd/resolved.conf.d/50-cairn.conf";

/// With none, the network's are used again.
pub async fn use_name_servers(servers: &[Ipv4Addr]) -> Result<()> {
    let lines: String = servers.iter().map(|server| format!("DNS={server}\n")).collect();
    // `~.` sends every name to these, and none to a link's own servers.
    let wanted = if servers.is_empty() { lines } else { format!("[Resolve]\n{lines}Domains=~.\n") };
    if fs::read_to_string(DROP_IN).unwrap_or_default() != wanted {
        files::write(Path::new(DROP_IN), wanted, files::PUBLIC)?;
        units::run("systemctl", &["try-restart", "systemd-resolved.service"]).await?;
    }
    Ok(())
}
