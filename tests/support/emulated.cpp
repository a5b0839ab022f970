// Calls a library's functions for emulated.py. Their memory is a file that both processes map.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

int main(int, char** arguments) {
    void* library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return std::fputs(dlerror(), stderr), 1;
    void* memory = mmap(nullptr, std::atol(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[2], O_RDWR), 0);
    std::printf("%ld\n", (long)memory), std::fflush(stdout);
    char name[64];
    for (long a[7]; std::scanf("%63s %ld %ld %ld %ld %ld %ld %ld", name, a, a + 1, a + 2, a + 3, a + 4, a + 5, a + 6) == 8;) {
        auto function = (int (*)(long, long, long, long, long, long, long))dlsym(library, name);
        std::printf("%d\n", function(a[0], a[1], a[2], a[3], a[4], a[5], a[6])), std::fflush(stdout);
    }
}
