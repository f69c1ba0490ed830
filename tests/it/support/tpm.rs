//! Real software TPMs, certified by a CA of the test's own, that have booted a made-up image.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use cairn_attest::{AcceptedImage, Admission, EndorsementCa, Policy};
use cairn_model::{Digest, Digest384, ImageMeasurements, Sha384Measurements};
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::pty;
use nix::sys::termios;
use sha2::{Digest as _, Sha384};
use tempfile::TempDir;
use tss_esapi::handles::PcrHandle;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::DigestValues;

use super::netns::scratch;

/// A CA for endorsement keys, run by `swtpm_localca`.
pub struct EkCa {
    folder: TempDir,
}

impl EkCa {
    /// With a P-256 root, which is quick to make.
    pub fn new() -> Self {
        let ca = Self::unseeded();
        let key = rcgen::KeyPair::generate().unwrap();
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, "test TPM maker");
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        fs::write(ca.file("signkey.pem"), key.serialize_pem()).unwrap();
        fs::write(ca.file("issuercert.pem"), params.self_signed(&key).unwrap().pem()).unwrap();
        ca
    }

    /// `swtpm_localca` makes its own RSA root and intermediate when it certifies the first TPM.
    pub fn unseeded() -> Self {
        let ca = Self { folder: scratch() };
        let at = ca.folder.path().display();
        let localca = format!(
            "statedir = {at}\nsigningkey = {at}/signkey.pem\nissuercert = {at}/issuercert.pem\ncertserial = {at}/serial\n"
        );
        let setup = format!(
            "create_certs_tool = swtpm_localca\ncreate_certs_tool_config = {at}/localca.conf\n\
             create_certs_tool_options = {at}/localca.options\n"
        );
        fs::write(ca.file("localca.conf"), localca).unwrap();
        fs::write(ca.file("localca.options"), "").unwrap();
        fs::write(ca.file("setup.conf"), setup).unwrap();
        ca
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Admits these images by themselves, in any role, on this CA's TPMs, which count as ours.
    pub fn policy(&self, images: &[&Image]) -> Policy {
        let mut policy = Policy { admission: Admission::Automatic, ..Policy::default() };
        policy.images = images.iter().map(|image| image.accepted()).collect();
        policy.endorsement.cas =
            vec![EndorsementCa::new(&fs::read(self.file("issuercert.pem")).unwrap(), true).unwrap()];
        policy
    }
}

/// What firmware measures, as pairs of a PCR and the bytes that are hashed into it.
pub type Boot = Vec<(u8, Vec<u8>)>;

/// An image whose parts are short texts.
#[derive(Clone)]
pub struct Image {
    name: String,
}

impl Image {
    pub const CMDLINE: &str = "console=ttyS0 roothash=00";

    pub fn new(name: &str) -> Self {
        Self { name: name.into() }
    }

    /// `loader`, `uki`, `kernel`, `initrd` or `sections`.
    pub fn part(&self, part: &str) -> Vec<u8> {
        format!("{part} of {}", self.name).into_bytes()
    }

    pub fn boot(&self) -> Boot {
        let mut boot = vec![(0, b"firmware".to_vec()), (4, b"Calling EFI Application from Boot Option".to_vec())];
        boot.extend((0..8).map(|pcr| (pcr, vec![0; 4])));
        boot.extend([(4, self.part("loader")), (4, self.part("uki")), (11, self.part("sections"))]);
        boot.extend([(4, self.part("kernel")), (9, utf16(Self::CMDLINE)), (9, self.part("initrd"))]);
        boot
    }

    pub fn accepted(&self) -> AcceptedImage {
        let digest = |part| Digest::of(self.part(part));
        let wide = |part| Digest384::of(self.part(part));
        let measurements = ImageMeasurements {
            loader: Some(digest("loader")),
            uki: digest("uki"),
            kernel: digest("kernel"),
            cmdline: Self::CMDLINE.into(),
            pcr9: Digest::ZERO.extended(Digest::of(utf16(Self::CMDLINE))).extended(digest("initrd")),
            pcr11: Digest::ZERO.extended(digest("sections")),
            sha384: Some(Sha384Measurements {
                loader: Some(wide("loader")),
                uki: wide("uki"),
                kernel: wide("kernel"),
                pcr9: Digest384::replay([Digest384::of(utf16(Self::CMDLINE)), wide("initrd")]),
                pcr11: Digest384::replay([wide("sections")]),
            }),
            tdx: Some(super::ccel::sample_measurements(&self.name)),
        };
        AcceptedImage { name: self.name.clone(), control_plane: true, measurements }
    }
}

/// A command line as UEFI passes it.
pub fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

/// One machine's TPM, with SHA-256 and SHA-384 banks and no resource manager.
///
/// It sits behind a pseudo-terminal, so it is reached from any network namespace, with the TCTI that nodes use.
/// Only one client may talk to it at a time.
pub struct Swtpm {
    folder: TempDir,
    process: Mutex<Child>,
    terminal: Terminal,
}

impl Swtpm {
    /// A TPM that `ca` certified, just after firmware has booted `image`.
    pub fn booted(ca: &EkCa, image: &Image) -> Self {
        let tpm = Self::manufacture(Some(ca));
        tpm.play(&image.boot());
        tpm
    }

    /// Powered on, with nothing measured. Without a CA it has neither a stored endorsement key nor a certificate.
    pub fn manufacture(ca: Option<&EkCa>) -> Self {
        let folder = scratch();
        let mut setup = Command::new("swtpm_setup");
        setup.args(["--tpm2", "--pcr-banks", "sha256,sha384", "--tpm-state"]).arg(folder.path());
        if let Some(ca) = ca {
            setup.arg("--create-ek-cert").arg("--config").arg(ca.file("setup.conf"));
        }
        let output = setup.output().expect("swtpm_setup is installed");
        assert!(output.status.success(), "{output:?}");

        Self::with_state(folder)
    }

    /// What a host can do to a virtual TPM. Nothing is measured in the copy.
    pub fn copy(&self) -> Self {
        let (folder, state) = (scratch(), "tpm2-00.permall");
        fs::copy(self.folder().join(state), folder.path().join(state)).unwrap();
        Self::with_state(folder)
    }

    fn with_state(folder: TempDir) -> Self {
        let terminal = Terminal::new();
        Self { process: start(folder.path(), &terminal.master).into(), folder, terminal }
    }

    pub fn tcti(&self) -> String {
        self.terminal.tcti()
    }

    pub fn terminal(&self) -> &Terminal {
        &self.terminal
    }

    pub fn firmware_log(&self) -> PathBuf {
        self.folder.path().join("firmware-log")
    }

    /// Stands for `/run`: a power cut empties it.
    pub fn run_dir(&self) -> PathBuf {
        self.folder.path().join("run")
    }

    /// Extends what firmware would, and writes the matching log.
    pub fn play(&self, boot: &Boot) {
        self.extend(boot);
        fs::write(self.firmware_log(), firmware_log(boot)).unwrap();
    }

    /// Extends both banks and logs nothing.
    pub fn extend(&self, events: &[(u8, Vec<u8>)]) {
        let mut context = tss_esapi::Context::new(self.tcti().parse().unwrap()).unwrap();
        context.set_sessions((Some(AuthSession::Password), None, None));
        for (pcr, data) in events {
            let mut digests = DigestValues::new();
            digests.set(HashingAlgorithm::Sha256, Digest::of(data).0.to_vec().try_into().unwrap());
            digests.set(HashingAlgorithm::Sha384, Sha384::digest(data).to_vec().try_into().unwrap());
            context.pcr_extend(PcrHandle::try_from(u32::from(*pcr)).unwrap(), digests).unwrap();
        }
    }

    /// Cuts the power with no orderly shutdown, then boots again.
    pub fn power_cycle(&self, boot: &Boot) {
        self.stop();
        if self.run_dir().exists() {
            fs::remove_dir_all(self.run_dir()).unwrap();
        }
        termios::tcflush(&self.terminal.slave, termios::FlushArg::TCIOFLUSH).unwrap();
        termios::tcflush(&self.terminal.master, termios::FlushArg::TCIOFLUSH).unwrap();
        *self.process.lock().unwrap() = start(self.folder.path(), &self.terminal.master);
        self.play(boot);
    }

    /// What the kernel's resource manager does when a client dies: drops its reply, objects and sessions.
    pub fn release(&self) {
        const GET_SEVEN_RANDOM_BYTES: &[u8] = b"\x80\x01\0\0\0\x0c\0\0\x01\x7b\0\x07";
        const ITS_REPLY: &[u8] = b"\x80\x01\0\0\0\x13\0\0\0\0\0\x07";
        let (mut device, mut said) = (&self.terminal.slave, Vec::<u8>::new());
        let speaks = |milliseconds: u16| {
            poll(&mut [PollFd::new(self.terminal.slave.as_fd(), PollFlags::POLLIN)], milliseconds).unwrap() > 0
        };
        // The TPM works in order, so whatever it still owed comes before this reply.
        while !said.windows(ITS_REPLY.len()).any(|window| window == ITS_REPLY) {
            device.write_all(GET_SEVEN_RANDOM_BYTES).unwrap();
            assert!(speaks(60_000), "the TPM does not answer");
            while speaks(50) {
                let mut chunk = [0u8; 4096];
                let length = device.read(&mut chunk).unwrap();
                said.extend(&chunk[..length]);
            }
        }
        for kind in ["--transient-object", "--loaded-session"] {
            self.tool(&["tpm2_flushcontext", kind]);
        }
    }

    /// Runs one of tpm2-tools in the TPM's folder, and returns its output.
    pub fn tool(&self, words: &[&str]) -> String {
        let mut tool = Command::new(words[0]);
        tool.args(&words[1..]).env("TPM2TOOLS_TCTI", self.tcti()).current_dir(self.folder());
        let output = tool.output().expect("tpm2-tools are installed");
        assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn stop(&self) {
        let mut process = self.process.lock().unwrap();
        let _ = process.kill();
        let _ = process.wait();
    }
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A raw pseudo-terminal that stands for a TPM's device file.
pub struct Terminal {
    pub master: OwnedFd,
    /// Keeps the terminal up between clients. When the test dies, swtpm sees it close and exits.
    pub slave: File,
    device: String,
}

impl Terminal {
    pub fn new() -> Self {
        let master = pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        let device = pty::ptsname_r(&master).unwrap();
        let slave = OpenOptions::new().read(true).write(true).custom_flags(nix::libc::O_NOCTTY).open(&device).unwrap();
        let mut mode = termios::tcgetattr(&slave).unwrap();
        termios::cfmakeraw(&mut mode);
        termios::tcsetattr(&slave, termios::SetArg::TCSANOW, &mode).unwrap();
        Self { master: master.into(), slave, device }
    }

    pub fn tcti(&self) -> String {
        format!("device:{}", self.device)
    }
}

/// A TPM command or reply.
pub fn read_message(from: &mut File) -> std::io::Result<Vec<u8>> {
    let mut message = vec![0; 6];
    from.read_exact(&mut message)?;
    message.resize(u32::from_be_bytes(message[2..].try_into().unwrap()) as usize, 0);
    from.read_exact(&mut message[6..]).map(|()| message)
}

fn start(state: &Path, master: &OwnedFd) -> Child {
    Command::new("sh")
        // swtpm does not take a standard descriptor.
        .args(["-c", "exec swtpm \"$@\" 3<&0 </dev/null", "swtpm"])
        .args(["chardev", "--tpm2", "--fd", "3", "--flags", "not-need-init,startup-clear", "--tpmstate"])
        .arg(format!("dir={}", state.display()))
        .stdin(master.try_clone().unwrap())
        .stdout(Stdio::null())
        .spawn()
        .unwrap()
}

/// A crypto-agile log of both banks.
pub fn firmware_log(boot: &Boot) -> Vec<u8> {
    let le32 = |number: usize| u32::try_from(number).unwrap().to_le_bytes();
    let (no_action, action) = (le32(3), le32(0x8000_0007));
    let (sha256, sha384) = ([0x0b, 0], [0x0c, 0]);
    let header = [
        b"Spec ID Event03\0".as_slice(),
        &[0, 0, 0, 0, 0, 2, 0, 2],
        &le32(2),
        &sha256,
        &[32, 0],
        &sha384,
        &[48, 0],
        &[0],
    ];
    let header = header.concat();
    let mut log = [le32(0).as_slice(), &no_action, &[0; 20], &le32(header.len()), &header].concat();
    for (pcr, data) in boot {
        let digests = [le32(2).as_slice(), &sha256, &Digest::of(data).0, &sha384, &Sha384::digest(data)].concat();
        // Firmware does not log a program itself.
        let data: &[u8] = if data.starts_with(b"MZ") { b"a program" } else { data };
        log.extend([le32((*pcr).into()).as_slice(), &action, &digests, &le32(data.len()), data].concat());
    }
    log
}
