/* Maps the file of weights, once it is known to be the one that was built with this code. */

typedef struct {
    char magic[16], build_id[32];
} weights_header;

#define REFUSE_FILE(...) fail(error, TORCHLOWER_INVALID_FILE, __VA_ARGS__)

static torchlower_status check_weights(int file, const char *path, torchlower_error *error) {
    struct stat status;
    weights_header header;
    if (fstat(file, &status) || !S_ISREG(status.st_mode)) return REFUSE_FILE("%s is not a file", path);
    if (pread(file, &header, sizeof header, 0) == sizeof header) {
        if (memcmp(header.magic, WEIGHTS_MAGIC, sizeof header.magic))
            return REFUSE_FILE("%s is not a file of weights in the format of this library", path);
        if (memcmp(header.build_id, BUILD_ID, sizeof header.build_id))
            return REFUSE_FILE("%s does not match this library: they come from different builds", path);
    }
    if (status.st_size != WEIGHTS_BYTES)
        return REFUSE_FILE("%s is %s: it has %" PRId64 " bytes and should have %" PRId64, path,
                           status.st_size < WEIGHTS_BYTES ? "truncated" : "damaged", (int64_t)status.st_size,
                           (int64_t)WEIGHTS_BYTES);
    return TORCHLOWER_OK;
}

static torchlower_status map_weights(const char *path, char **weights, torchlower_error *error) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return REFUSE_FILE("cannot open %s: %s", path, strerror(errno));
    torchlower_status status = check_weights(file, path, error);
    void *pages = status ? MAP_FAILED : mmap(NULL, WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE, file, 0);
    if (pages != MAP_FAILED) {
        madvise(pages, WEIGHTS_BYTES, MADV_HUGEPAGE);
        *weights = pages;
    } else if (!status) {
        status = fail(error, errno == ENOMEM ? TORCHLOWER_OUT_OF_MEMORY : TORCHLOWER_INVALID_FILE, "cannot map %s: %s",
                      path, strerror(errno));
    }
    close(file);
    return status;
}
