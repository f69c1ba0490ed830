//! A Debian 13 root with the programs that build and boot images, so that the host's own versions do not matter.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::cache;
use super::pins::Fetcher;

/// The folders of the root that a command sees. The rest of its `/` is empty and writable, to take mount points.
const ROOT_FOLDERS: [&str; 2] = ["usr", "etc"];
const USR_LINKS: [&str; 4] = ["bin", "sbin", "lib", "lib64"];
/// Downloads need the host's name service.
const HOST_FILES: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];
const HOST_DEVICES: [&str; 2] = ["/dev/kvm", "/dev/net/tun"];
const HOST_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];

#[derive(Clone, Debug)]
pub struct Tools {
    root: PathBuf,
}

impl Tools {
    /// Finds the root in the cache, or makes it from `mkosi/packages/tools`.
    pub fn ensure(progress: &dyn Fn(&str)) -> Result<Self> {
        Self::fetch(Fetcher { locked: false, progress })
    }

    pub fn fetch(fetcher: Fetcher) -> Result<Self> {
        let said = fetcher.run("debian-root", &["tools".as_ref()]).context("cannot make the Debian 13 tools root")?;
        Ok(Self { root: cache::dir().join(said.trim_end().rsplit('/').next().unwrap_or_default()) })
    }

    /// Where a file of the root, such as `usr/share/OVMF/OVMF_CODE_4M.fd`, is on the host.
    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        let inside = inside.as_ref();
        self.root.join(inside.strip_prefix("/").unwrap_or(inside))
    }

    /// A command that runs `program` in the root, with `shared_folders` writable at their own absolute paths.
    ///
    /// It keeps the caller's network and process namespaces, and is killed when the thread that spawned it ends.
    /// The child is bubblewrap: the program is killed with it, and gets no signal sent to it.
    pub fn command(&self, program: impl AsRef<OsStr>, shared_folders: &[&Path]) -> Command {
        let absolute = |folder: &&Path| std::path::absolute(folder).unwrap_or_else(|_| folder.into());
        let mounts: Vec<_> = shared_folders.iter().map(absolute).map(|folder| (folder.clone(), folder)).collect();
        self.command_with_mounts(program, &mounts)
    }

    /// Like [`Self::command`], but each folder of the host appears at a path of the caller's choice.
    pub fn command_with_mounts(&self, program: impl AsRef<OsStr>, mounts: &[(PathBuf, PathBuf)]) -> Command {
        let mut command = self.bubblewrap();
        command.envs(HOST_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.args(["--bind", "/proc", "/proc", "--ro-bind", "/sys", "/sys"]);
        command.args(["--dir", "/tmp", "--dir", "/run", "--dir", "/var/tmp", "--symlink", "../run", "/var/run"]);
        for file in HOST_FILES {
            command.args(["--ro-bind-try", file, file]);
        }
        for device in HOST_DEVICES {
            command.args(["--dev-bind-try", device, device]);
        }
        for (on_host, inside) in mounts {
            command.arg("--bind").arg(on_host).arg(inside);
        }
        command.arg("--").arg(program);
        command
    }

    /// For a stranger's file. The program reads it as `/input`, writes to `/output`, and has nothing else of the host.
    pub fn confined(&self, program: impl AsRef<OsStr>, input: &Path, output: &Path) -> Command {
        let mut command = self.bubblewrap();
        command.args(["--unshare-all", "--new-session", "--cap-drop", "ALL"]);
        command.arg("--ro-bind").arg(input).arg("/input").arg("--bind").arg(output).arg("/output");
        command.args(["--remount-ro", "/", "--"]).arg(program);
        command
    }

    fn bubblewrap(&self) -> Command {
        let mut command = Command::new("bwrap");
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("LANG", "C.UTF-8").env("HOME", "/tmp");
        command.args(["--die-with-parent", "--dev", "/dev"]);
        for folder in ROOT_FOLDERS {
            command.arg("--ro-bind").arg(self.path(folder)).arg(format!("/{folder}"));
        }
        for link in USR_LINKS {
            command.args(["--symlink", &format!("usr/{link}"), &format!("/{link}")]);
        }
        command
    }
}
