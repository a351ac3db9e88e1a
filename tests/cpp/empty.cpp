// Must start, though it names nothing in the libraries that it is linked to.

int main() {}
