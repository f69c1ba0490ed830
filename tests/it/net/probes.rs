//! Ways to find out what gets through.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use crate::support::netns::{BRIDGE, Host, Network, PATIENCE, Process, eventually};

/// What [`serve`] answers, after the caller's address.
pub const PAYLOAD: &str = "for the eyes of the cluster only";
/// Load can only make a blocked path look more blocked, and every open path is retried.
const SILENCE: Duration = Duration::from_millis(400);

/// Answers each TCP connection to these ports.
pub fn serve(host: &Host, ports: &[u16]) {
    for port in ports {
        let listener = host.block_on(tokio::net::TcpListener::bind(("::", *port))).unwrap();
        host.spawn(async move {
            while let Ok((mut stream, caller)) = listener.accept().await {
                stream.write_all(format!("{} {PAYLOAD}", caller.ip().to_canonical()).as_bytes()).await.ok();
            }
        });
    }
}

/// Returns the address that the server saw the call come from.
#[track_caller]
pub fn assert_open(from: &Host, to: &str) -> String {
    let mut stream = None;
    eventually(&format!("{to} accepts a connection"), || {
        stream = connect(from, to);
        stream.is_some()
    });
    let (mut stream, mut answer) = (stream.unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer.strip_suffix(PAYLOAD).unwrap().trim().to_owned()
}

#[track_caller]
pub fn assert_closed(from: &Host, to: &str) {
    assert!(connect(from, to).is_none(), "{to} accepted a connection");
}

/// For a path that a change is about to close. One miss may be only a stall.
#[track_caller]
pub fn await_closed(from: &Host, to: &str) {
    eventually(&format!("{to} accepts no connection"), || (0..3).all(|_| connect(from, to).is_none()));
}

fn connect(from: &Host, to: &str) -> Option<TcpStream> {
    from.enter(|| TcpStream::connect_timeout(&to.parse().unwrap(), SILENCE).ok())
}

pub struct Datagrams(pub UdpSocket);

impl Datagrams {
    pub fn bind(host: &Host, address: &str) -> Self {
        let mut socket = None;
        // A child that another test has just forked may still hold the port's last socket.
        eventually("the port is free", || {
            socket = host.enter(|| UdpSocket::bind(address.parse::<SocketAddr>().unwrap())).ok();
            socket.is_some()
        });
        Self(socket.unwrap())
    }

    /// A packet that the sender's own firewall drops is an error, which here counts as a loss.
    pub fn send(&self, text: &str, to: &str) {
        self.0.send_to(text.as_bytes(), to.parse::<SocketAddr>().unwrap()).ok();
    }

    #[track_caller]
    pub fn assert_receives(&self, text: &str) {
        assert_eq!(self.receive(PATIENCE).as_deref(), Some(text));
    }

    #[track_caller]
    pub fn assert_silent(&self) {
        assert_eq!(self.receive(SILENCE), None);
    }

    fn receive(&self, limit: Duration) -> Option<String> {
        let mut buffer = [0; 9000];
        self.0.set_read_timeout(Some(limit)).unwrap();
        let length = self.0.recv(&mut buffer).ok()?;
        Some(String::from_utf8_lossy(&buffer[..length]).into())
    }
}

/// Everything that crosses the bridge.
pub struct Capture<'a> {
    network: &'a Network,
    _tcpdump: Process,
}

impl<'a> Capture<'a> {
    const FILE: &'static str = "/run/capture";

    pub fn start(network: &'a Network) -> Self {
        let mut tcpdump = network.switch().command("tcpdump");
        tcpdump.args(["-i", BRIDGE, "--immediate-mode", "-s", "9100", "-U", "-w", "-"]).stderr(Stdio::piped());
        let mut tcpdump = Process::start(tcpdump.stdout(fs::File::create(network.switch().path(Self::FILE)).unwrap()));
        let mut notes = BufReader::new(tcpdump.0.stderr.as_mut().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().contains("listening on")), "tcpdump did not start");
        Self { network, _tcpdump: tcpdump }
    }

    /// Whether any packet so far holds `text`.
    pub fn contains(&self, text: &str) -> bool {
        self.catch_up();
        self.holds(text)
    }

    /// One line for each packet so far that matches a tcpdump filter.
    pub fn matching(&self, filter: &str) -> String {
        self.catch_up();
        let output = self.network.switch().command("tcpdump").args(["-n", "-r", Self::FILE, filter]).output().unwrap();
        let notes = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() || notes.contains("truncated"), "{notes}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Sends a marker and waits for it, so that a slow tcpdump cannot pass for a quiet wire.
    fn catch_up(&self) {
        let sender = self.network.host("198.51.100.1/24");
        let (socket, marker) = (Datagrams::bind(&sender, "0.0.0.0:0"), format!("marker {}.", sender.id()));
        socket.0.set_broadcast(true).unwrap();
        eventually("the capture has the marker", || {
            socket.send(&marker, "198.51.100.255:9");
            self.holds(&marker)
        });
    }

    fn holds(&self, text: &str) -> bool {
        let bytes = fs::read(self.network.switch().path(Self::FILE)).unwrap();
        bytes.windows(text.len()).any(|window| window == text.as_bytes())
    }
}

/// dnsmasq with no upstream server and none of the machine's files.
pub fn dnsmasq(host: &Host, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Process {
    let mut command = host.command("dnsmasq");
    command.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--no-ping", "--leasefile-ro"]);
    let process = Process::start(command.args(arguments).stderr(Stdio::null()));
    eventually("dnsmasq listens", || host.run("ss -Hlun").contains(":53 "));
    process
}
