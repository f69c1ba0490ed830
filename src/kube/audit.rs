//! The API server's audit log: who asked for what, and never what an object holds.

use std::fs::{DirBuilder, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result};
use cairn_os::files;
use serde_json::{Value, json};

use super::Paths;
use super::kubelet::NODES_GROUP;

/// Its name in `cairn logs`.
pub const SERVICE: &str = "kube-audit";
const POLICY: &str = "audit-policy.json";
const FILE_MIB: u32 = 32;
const OLDER_FILES: u32 = 3;
const RECENT_BYTES: u64 = 1 << 20;

const READS: [&str; 3] = ["get", "list", "watch"];
const SYSTEM_ACCOUNTS: &str = "system:serviceaccounts:kube-system";
const CONTROLLERS: [&str; 3] = ["system:kube-controller-manager", "system:kube-scheduler", "cairn:agent"];

/// The latest events, oldest first, also from before a rotation. `None` where no API server has run.
pub fn recent(paths: &Paths) -> Result<Option<String>> {
    // `audit-TIME.log` comes before `audit.log`.
    let logs = files::children(paths.audit());
    let mut bytes = Vec::new();
    for log in logs.iter().rev() {
        let (mut file, mut older) = (File::open(log)?, Vec::new());
        let room = RECENT_BYTES - bytes.len() as u64;
        let start = file.metadata()?.len().saturating_sub(room);
        file.seek(SeekFrom::Start(start))?;
        file.take(room).read_to_end(&mut older)?;
        bytes = [older, bytes].concat();
        if start > 0 {
            let partial = bytes.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            bytes.drain(..partial);
            break;
        }
    }
    Ok((!logs.is_empty()).then(|| String::from_utf8_lossy(&bytes).into_owned()))
}

pub(super) fn flags(paths: &Paths) -> [(&'static str, String); 4] {
    [
        ("audit-policy-file", paths.control_plane().join(POLICY).display().to_string()),
        ("audit-log-path", paths.audit().join("audit.log").display().to_string()),
        ("audit-log-maxsize", FILE_MIB.to_string()),
        ("audit-log-maxbackup", OLDER_FILES.to_string()),
    ]
}

/// The state disk must be mounted.
pub(super) fn write_files(paths: &Paths) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(paths.audit());
    made.with_context(|| format!("cannot make {}", paths.audit().display()))?;
    files::write(&paths.control_plane().join(POLICY), policy().to_string(), files::PUBLIC)
}

/// The first rule that matches decides. None is above `Metadata`, so no body is ever logged.
fn policy() -> Value {
    let core = |resources: &[&str]| json!({ "group": "", "resources": resources });
    let reviews = json!([{ "group": "authentication.k8s.io" }, { "group": "authorization.k8s.io" }]);
    let sensitive = core(&["secrets", "pods/exec", "pods/attach", "pods/portforward", "nodes/proxy"]);
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            // The API server's calls to itself.
            { "level": "None", "users": ["system:apiserver"] },
            {
                "level": "None",
                "verbs": ["get"],
                "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version*", "/api*", "/openapi*"],
            },
            {
                "level": "None",
                "verbs": ["get", "list", "watch", "create", "update", "patch"],
                "resources": [
                    core(&["events"]),
                    { "group": "events.k8s.io" },
                    { "group": "coordination.k8s.io", "resources": ["leases"] },
                ],
            },
            // What the thief of a controller's token would do.
            { "level": "Metadata", "userGroups": [SYSTEM_ACCOUNTS], "resources": [sensitive] },
            { "level": "None", "verbs": READS, "userGroups": [NODES_GROUP, SYSTEM_ACCOUNTS] },
            { "level": "None", "verbs": READS, "users": CONTROLLERS },
            { "level": "None", "userGroups": [NODES_GROUP], "resources": [core(&["nodes/status", "pods/status"])] },
            { "level": "None", "userGroups": [NODES_GROUP, SYSTEM_ACCOUNTS], "resources": reviews },
            // Anyone who reaches the port could otherwise push all else out, with a few long URLs.
            { "level": "Metadata", "userGroups": ["system:authenticated"] },
        ],
    })
}
