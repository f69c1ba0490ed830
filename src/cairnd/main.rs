fn main() -> std::process::ExitCode {
    if std::process::id() == 1 { cairnd::init::main() } else { cairnd::main() }
}
