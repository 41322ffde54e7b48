/* Physical memory. An allocation is a file in $CUDA_SIM_FOLDER, whose name starts with its GPU.
 *
 * It lives while any opening of the file has a read lock. Linux keeps such a lock for as long as
 * an fd, a mapping or a queued message refers to that opening, and drops it if its holder is killed.
 */
#include "simulator.h"

#include <dirent.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/random.h>

int open_in_folder(const char *name, int flags) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("CUDA_SIM_FOLDER"), name);
    return open(path, flags | O_CLOEXEC, 0666);
}

int gpu_in_name(const char *name) {
    bool valid = name[0] >= '0' && name[0] < '0' + GPUS && name[1] == '-';
    return valid ? name[0] - '0' : -1;
}

static void hold(int fd) {
    struct flock shared = {.l_type = F_RDLCK};
    if (fcntl(fd, F_OFD_SETLK, &shared))
        abort();
}

/* An fd that does not keep the allocation alive, or -1 if it is gone. */
int open_allocation(const char *name) {
    int fd = open_in_folder(name, O_RDWR);
    struct flock probe = {.l_type = F_WRLCK};
    if (fd < 0 || fcntl(fd, F_OFD_GETLK, &probe) || probe.l_type != F_UNLCK)
        return fd;
    close(fd);
    return -1;
}

/* An fd that keeps alive an allocation that the caller knows to exist. */
int hold_allocation(const char *name) {
    int fd = open_in_folder(name, O_RDWR);
    hold(fd);
    return fd;
}

/* One process at a time counts or allocates, or a new file could be taken for a dead one. */
static DIR *lock_folder(void) {
    DIR *folder = opendir(getenv("CUDA_SIM_FOLDER"));
    if (!folder)
        abort();
    while (flock(dirfd(folder), LOCK_EX))
        continue;
    return folder;
}

static void unlock_folder(DIR *folder) {
    flock(dirfd(folder), LOCK_UN); /* closing is not enough if another thread has forked */
    closedir(folder);
}

/* Also removes the files of dead allocations. */
static size_t count_free(DIR *folder, int gpu) {
    size_t left = CAPACITY;
    for (struct dirent *file = readdir(folder); file; file = readdir(folder)) {
        if (gpu_in_name(file->d_name) != gpu)
            continue;
        int fd = open_allocation(file->d_name);
        if (fd < 0) {
            unlinkat(dirfd(folder), file->d_name, 0);
            continue;
        }
        left -= lseek(fd, 0, SEEK_END);
        close(fd);
    }
    return left;
}

size_t free_bytes(int gpu) {
    DIR *folder = lock_folder();
    size_t left = count_free(folder, gpu);
    unlock_folder(folder);
    return left;
}

/* An fd that keeps a new allocation, full of junk, alive; or -1 if the GPU has no room. */
int create_allocation(int gpu, size_t size, char name[NAME_SIZE]) {
    DIR *folder = lock_folder();
    if (size > count_free(folder, gpu)) {
        unlock_folder(folder);
        return -1;
    }
    unsigned long id;
    if (getrandom(&id, sizeof id, 0) != sizeof id)
        abort();
    snprintf(name, NAME_SIZE, "%d-%lx", gpu, id);
    int fd = open_in_folder(name, O_RDWR | O_CREAT | O_EXCL);
    if (fd < 0 || ftruncate(fd, size))
        abort();
    hold(fd);
    unlock_folder(folder);
    void *bytes = mmap(NULL, size, PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    memset(bytes, 0xCD, size);
    munmap(bytes, size);
    return fd;
}
