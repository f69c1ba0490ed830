fn main() -> std::process::ExitCode {
    if std::process::id() == 1 { cairn::init::main() } else { cairn::agent::main() }
}
