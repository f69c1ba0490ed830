//! What differs between releases of systemd-stub. Each row comes from that release's source.

use cairn_model::Invalid;

use super::pe::Program;

/// From here on the stub puts a secret of the machine into the initrd.
const FIRST_WITH_BOOT_SECRET: u32 = 261;

const PCRSIG: (&str, &str) = (".pcrsig", "tpm2-pcr-signature.json");
const PCRPKEY: (&str, &str) = (".pcrpkey", "tpm2-pcr-public-key.pem");

/// All of them have the firmware load the kernel, which so enters PCR 4.
const KNOWN: [Stub; 3] = [
    Stub {
        version: 252,
        measured: &[".linux", ".osrel", ".cmdline", ".initrd", ".splash", ".dtb", ".pcrpkey"],
        extra_files: &[PCRSIG, PCRPKEY],
        trims_start: false,
    },
    Stub {
        version: 254,
        measured: &[".linux", ".osrel", ".cmdline", ".initrd", ".splash", ".dtb", ".uname", ".sbat", ".pcrpkey"],
        extra_files: &[PCRSIG, PCRPKEY],
        trims_start: false,
    },
    Stub {
        version: 257,
        measured: &[
            ".linux", ".osrel", ".cmdline", ".initrd", ".ucode", ".splash", ".dtb", ".uname", ".sbat", ".pcrpkey",
            ".profile",
        ],
        extra_files: &[PCRSIG, PCRPKEY, (".osrel", "os-release"), (".profile", "profile")],
        trims_start: true,
    },
];

pub struct Stub {
    pub version: u32,
    /// In the order in which they extend PCR 11.
    pub measured: &'static [&'static str],
    /// Sections that are appended to the initrd as files under `/.extra`, in order.
    pub extra_files: &'static [(&'static str, &'static str)],
    /// Whether it also drops white space before the command line, and takes DEL for some.
    trims_start: bool,
}

impl Stub {
    pub fn of(uki: &Program) -> Result<&'static Self, Invalid> {
        let Some(version) = uki.systemd_version("systemd-stub")? else {
            return Err(Invalid("this EFI program is not a UKI made with systemd-stub".into()));
        };
        KNOWN.iter().find(|stub| stub.version == version).ok_or_else(|| {
            let cause = match version {
                FIRST_WITH_BOOT_SECRET.. => "which adds a secret of the machine to the initrd, so PCR 9 is not fixed",
                _ => "whose measurements are not known",
            };
            let known = KNOWN.map(|stub| stub.version.to_string()).join(", ");
            Invalid(format!("the UKI has systemd-stub {version}, {cause}; build it with one of {known}"))
        })
    }

    pub fn knows(&self, section: &str) -> bool {
        self.measured.contains(&section) || section == PCRSIG.0
    }

    /// The command line as the stub passes it on: up to the first NUL, with spaces for control characters.
    pub fn cmdline(&self, section: &[u8]) -> String {
        let is_blank = |byte: u8| byte < b' ' || (self.trims_start && byte.is_ascii_control());
        let bytes = section.iter().copied().take_while(|byte| *byte != 0);
        let text: String = bytes.map(|byte| if is_blank(byte) { ' ' } else { byte.into() }).collect();
        if self.trims_start { text.trim_matches(' ') } else { text.trim_end_matches(' ') }.to_owned()
    }
}
