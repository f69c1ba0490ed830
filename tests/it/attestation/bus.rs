//! The wire between an agent and its TPM.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use cairn_host::tpm::Tpm;

use crate::support::tpm::{Swtpm, Terminal, read_message};

pub const QUOTE: u32 = 0x158;
pub const UNSEAL: u32 = 0x15e;

pub struct Bus {
    pub tpm: Tpm,
    /// How many more times an extend of PCR 10 slips in ahead of the chosen command.
    pub moves: Arc<AtomicUsize>,
    /// The agent's commands and their replies.
    pub traffic: Arc<Mutex<Vec<u8>>>,
    _terminal: Terminal,
}

impl Bus {
    pub fn to(swtpm: &Swtpm, chosen: u32) -> Self {
        let (terminal, moves, traffic) =
            (Terminal::new(), Arc::<AtomicUsize>::default(), Arc::<Mutex<Vec<u8>>>::default());
        let mut agent = File::from(terminal.master.try_clone().unwrap());
        let mut device = swtpm.terminal().slave.try_clone().unwrap();
        let (moves_left, seen) = (moves.clone(), traffic.clone());
        std::thread::spawn(move || {
            let extend =
                hex::decode(format!("80020000004100000182{:08x}00000009400000090000000000{:08x}000b{:064x}", 10, 1, 7));
            let mut run = |command: &[u8]| device.write_all(command).and_then(|()| read_message(&mut device)).unwrap();
            while let Ok(command) = read_message(&mut agent) {
                if command[6..10] == chosen.to_be_bytes() && moves_left.load(Ordering::SeqCst) > 0 {
                    moves_left.fetch_sub(1, Ordering::SeqCst);
                    assert_eq!(run(extend.as_ref().unwrap())[6..10], [0; 4]);
                }
                let reply = run(&command);
                seen.lock().unwrap().extend(command.iter().chain(&reply));
                agent.write_all(&reply).unwrap();
            }
        });
        let tpm = swtpm.open_at(&terminal.tcti()).unwrap().tpm().unwrap().clone();
        Self { tpm, moves, traffic, _terminal: terminal }
    }
}
