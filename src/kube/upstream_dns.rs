//! Tells the CoreDNS of this node where to forward.
//!
//! Its pod's own `resolv.conf` would not do: that is fixed when the pod starts, and CoreDNS exits if it names no server.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use cairn_os::files;

const MAX_FILE_BYTES: usize = 64 << 10;
/// Queries that may wait for an answer at once. This also ends a loop.
const MAX_QUERIES: usize = 1000;

/// The Corefile imports what this puts in `folder`, and CoreDNS's `reload` notices a change there.
pub fn write(resolv_conf: &Path, folder: &Path) -> Result<()> {
    let bytes = files::read_optional(resolv_conf, MAX_FILE_BYTES)?.unwrap_or_default();
    let (config, _) = resolv_conf::Config::parse_with_errors(&bytes);
    let servers = config.nameservers.iter().map(IpAddr::from);
    let usable = servers.filter(|server| server.is_ipv4() && !server.is_loopback() && !server.is_unspecified());
    let list = usable.map(|server| server.to_string()).collect::<Vec<_>>().join(" ");
    let text = match list.is_empty() {
        true => String::new(),
        false => format!("forward . {list} {{\n    max_concurrent {MAX_QUERIES}\n}}\n"),
    };
    let file = folder.join("forward.conf");
    if files::read_optional(&file, MAX_FILE_BYTES)?.unwrap_or_default() != text.as_bytes() {
        files::write(&file, text, files::PUBLIC)?;
    }
    Ok(())
}
