// Rust's extensions for Python ask bcryptprimitives.dll for random bytes, and Wine 8 has no such library.
__declspec(dllimport) unsigned char SystemFunction036(void *buffer, unsigned long size);

__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
    return SystemFunction036(buffer, (unsigned long)size);
}
