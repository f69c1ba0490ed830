fn main() {
    if std::process::id() == 1 {
        cairn::init::main()
    }
}
