export { encryptionKey } from '../codecs/encryption.js';
